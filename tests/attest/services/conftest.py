from tests.attest.base.proxy.conftest import _running, tinyproxy
from tests.attest.broker.conftest import _world, folder, machine, site, sqlite_folder

__all__ = ["_running", "_world", "folder", "machine", "site", "sqlite_folder", "tinyproxy"]
