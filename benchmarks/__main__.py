"""`python -m benchmarks NAME` runs one of the project's benchmarks."""

import sys

from benchmarks.harness import main

if __name__ == "__main__":
    sys.exit(main())
