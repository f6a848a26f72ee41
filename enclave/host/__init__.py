"""This machine as an attester: its enrolment, its TPM and its platform."""
