"""What the image's init starts. The VM powers off when this ends."""

import os

from enclave.vm.main import serve
from enclave.vm.port import open_carrier

if __name__ == "__main__":
    serve(open_carrier(), os.environ["ENCLAVE_HOME"])
    os._exit(0)  # tidying up would only delay the power-off
