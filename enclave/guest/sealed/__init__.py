"""Sealed folders: their format, which the owner's side shares, and the guest's use of it."""

AGE = b"age-encryption.org/v1\n"  # how every sealed file begins
