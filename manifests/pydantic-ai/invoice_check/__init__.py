"""Matches invoices with their purchase orders."""
