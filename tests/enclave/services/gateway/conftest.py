import ssl
from types import SimpleNamespace

import pytest

from attest.base.certificates import Credential, server_extensions


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    """One certificate for several sites, as a shared front end has."""
    ca = Credential.create("Test CA", ca=True)
    names = server_extensions("api.example.com", "other.example.com", "db.example.com")
    key_file = tmp_path_factory.mktemp("pki") / "server.pem"
    key_file.write_text(Credential.create("server", ca, extensions=names).to_pem())
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(key_file)
    client = ssl.create_default_context(cadata=ca.certificate_pem)
    return SimpleNamespace(
        ca_pem=ca.certificate_pem, key_file=key_file, server=server, client=client
    )
