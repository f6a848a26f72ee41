"""The first script that a bundle's Python runs.

Python starts with `-I -S`, so no variable, `.pth` file or `sitecustomize` has run, and the agent's
folder is not on the path.
"""

import gc
import sys

if __name__ == "__main__":
    importer = __import__("_enclave_importer")
    importer.install()
    folders = {layer.name: root for root, layer in importer.roots if layer}
    sys.path[:] = [folders["guest"], *sys.path, folders["packages"]]
    if "agent" in folders:
        gc.disable()  # imports make next to no garbage; both processes enable it again
        from enclave.guest.main import main
    else:  # the measured roots of a clean room
        from enclave.guest.room.main import main
    main()
