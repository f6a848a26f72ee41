from tests.attest.broker.conftest import _world, folder, machine, site, sqlite_folder

__all__ = ["_world", "folder", "machine", "site", "sqlite_folder"]
