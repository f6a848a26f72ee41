"""Through a bundle's anchor, even the relay's own key can vouch for one name only."""

import contextlib
import ssl

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from attest.base.certificates import Credential, issue, server_extensions
from attest.broker.http.listener import Certificates
from attest.relay.authority import anchor_pem, issuer_for
from attest.wire.keys import CURVE, to_jwk

HOST = "api.model.test"
KEY = ec.generate_private_key(CURVE)
ANCHOR = anchor_pem(to_jwk(KEY.public_key()), HOST)


@pytest.fixture(params=[0, ssl.VERIFY_X509_STRICT, ssl.VERIFY_X509_PARTIAL_CHAIN])
def connect(request):
    def connect(server_context, name, anchors=ANCHOR):
        context = ssl.create_default_context(cadata=anchors.decode())
        context.verify_flags = request.param
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = context.wrap_bio(back, there, server_hostname=name)
        server = server_context.wrap_bio(there, back, server_side=True)
        for side in (client, server) * 2:  # the server may ask for another key share
            with contextlib.suppress(ssl.SSLWantReadError):
                side.do_handshake()
        client.do_handshake()
        return client.getpeercert()["subjectAltName"]

    return connect


def serving(tmp_path, leaf, *chain):
    (tmp_path / "chain.pem").write_text(leaf.to_pem() + "".join(c.certificate_pem for c in chain))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "chain.pem")
    return context


def test_the_anchor_is_the_same_every_time():
    assert anchor_pem(to_jwk(KEY.public_key()), HOST) == ANCHOR


def test_every_new_leaf_is_trusted_for_its_host(connect):
    below = f"eu.{HOST}"
    anchors = ANCHOR + anchor_pem(to_jwk(KEY.public_key()), below)
    for host in (HOST, below, HOST):
        leaf = Certificates(issuer_for(KEY, host), [host]).context()
        assert connect(leaf, host, anchors) == (("DNS", host),)


@pytest.mark.parametrize(
    ("certified", "name", "why"),
    [
        (["bank.test"], "bank.test", "permitted subtree violation"),
        ([HOST, "bank.test"], "bank.test", "permitted subtree violation"),
        ([f"x{HOST}"], f"x{HOST}", "permitted subtree violation"),
        (["*.model.test"], "www.model.test", "permitted subtree violation"),
        ([f"eu.{HOST}"], f"eu.{HOST}", "excluded subtree violation"),
        (["192.0.2.7"], "192.0.2.7", "excluded subtree violation"),
        (["2001:db8::7"], "2001:db8::7", "excluded subtree violation"),
    ],
)
def test_a_leaf_for_another_name_is_refused(connect, certified, name, why):
    with pytest.raises(ssl.SSLCertVerificationError, match=why):
        connect(Certificates(issuer_for(KEY, HOST), certified).context(), name)


def test_a_common_name_is_no_way_round(connect, tmp_path):
    leaf = Credential.create("bank.test", issuer_for(KEY, HOST))
    with pytest.raises(ssl.SSLCertVerificationError, match="permitted subtree violation"):
        connect(serving(tmp_path, leaf), "bank.test")


def test_an_unconstrained_twin_of_the_anchor_is_no_way_round(connect, tmp_path):
    name = issuer_for(KEY, HOST).certificate.subject
    twin = Credential(issue(name, KEY.public_key(), KEY, ca=True), KEY)
    leaf = Credential.create("leaf", twin, extensions=server_extensions("bank.test"))
    with pytest.raises(ssl.SSLCertVerificationError, match=r"subtree violation|self-signed"):
        connect(serving(tmp_path, leaf, twin), "bank.test")


def test_the_key_that_fills_the_signature_can_issue_nothing(connect):
    filler = Credential(issuer_for(KEY, HOST).certificate, ec.derive_private_key(1, CURVE))
    with pytest.raises(ssl.SSLCertVerificationError, match=r"local issuer|signature failure"):
        connect(Certificates(filler, [HOST]).context(), HOST)
