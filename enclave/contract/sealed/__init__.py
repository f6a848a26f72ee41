"""The format of a sealed file: a tar archive of a narrow kind, encrypted with age."""

AGE = b"age-encryption.org/v1\n"  # how every sealed file begins
SUFFIX = ".age"  # of every sealed file's name
MAX_CHECKPOINT_FILE_BYTES = 64 * 2**20  # a root's, for a state of 1 TiB; a pack is far smaller
