"""The format of a sealed file: a tar archive of a narrow kind, encrypted with age."""

AGE = b"age-encryption.org/v1\n"  # how every sealed file begins
SUFFIX = ".age"  # of every sealed file's name
