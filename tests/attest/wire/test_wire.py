import hashlib
import json
import random

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from jwcrypto.jwe import JWE
from jwcrypto.jwk import JWK

from attest.wire import jwe, kbs, statements
from attest.wire.encoding import b64url, unb64url
from attest.wire.keys import CURVE, from_jwk, to_jwk

KEY = ec.generate_private_key(CURVE)
OTHER_KEY = ec.generate_private_key(CURVE)


def test_another_jose_library_opens_our_jwe():
    message = jwe.encrypt(b"the value", KEY.public_key())
    theirs = JWE()
    theirs.deserialize(json.dumps(message), JWK.from_pyca(KEY))
    assert theirs.payload == b"the value"


def test_the_protected_header_is_in_the_order_that_kbs_clients_recompute():
    header = unb64url(jwe.encrypt(b"", KEY.public_key())["protected"]).decode()
    assert header.startswith('{"alg":"ECDH-ES+A256KW","enc":"A256GCM","epk":{"crv":"P-256","kty"')


def test_a_jwe_opens_for_its_key_alone():
    with pytest.raises(ValueError, match="another key"):
        jwe.decrypt(jwe.encrypt(b"x", KEY.public_key()), OTHER_KEY)


def flipped(text, rng):
    data = bytearray(unb64url(text))
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return b64url(bytes(data))


def test_any_changed_bit_of_a_jwe_is_refused():
    rng = random.Random(1)
    message = jwe.encrypt(b"the value", KEY.public_key())
    assert jwe.decrypt(message, KEY) == b"the value"
    for _ in range(200):
        part = rng.choice(list(message))
        with pytest.raises(ValueError, match=r"."):
            jwe.decrypt({**message, part: flipped(message[part], rng)}, KEY)


def test_pyjwt_reads_our_statements():
    statement = statements.sign(statements.LEASE, {"id": "é"}, KEY)
    assert jwt.decode(statement, KEY.public_key(), algorithms=["ES256"]) == {"id": "é"}


def test_any_changed_bit_of_a_statement_is_refused():
    rng = random.Random(2)
    statement = statements.sign(statements.LEASE, {"id": "a"}, KEY)
    assert statements.verify(statements.LEASE, statement, KEY.public_key()) == {"id": "a"}
    for _ in range(200):
        parts = statement.split(".")
        index = rng.randrange(3)
        parts[index] = flipped(parts[index], rng)
        with pytest.raises(ValueError, match=r"altered|not a statement"):
            statements.verify(statements.LEASE, ".".join(parts), KEY.public_key())


@pytest.mark.parametrize(
    "forged",
    [
        statements.sign("other+jwt", {}, KEY),
        jwt.encode({}, None, algorithm="none", headers={"typ": statements.LEASE}),
    ],
    ids=["another type", "unsigned"],
)
def test_a_statement_of_another_kind_is_no_lease(forged):
    with pytest.raises(ValueError, match="not a statement of type"):
        statements.verify(statements.LEASE, forged, KEY.public_key())


def test_a_point_off_the_curve_is_no_key():
    with pytest.raises(ValueError, match=r"(?i)invalid"):
        from_jwk({**to_jwk(KEY.public_key()), "y": b64url(bytes(32))})


def test_the_bindings_are_those_of_kbs():
    key = {"kty": "EC", "alg": "A"}
    tpm = b'{"nonce":"n","tee-pubkey":{"alg":"A","kty":"EC"}}'
    sgx = b'{"additional-evidence":"{\\"a\\":1}","nonce":"n","tee-pubkey":{"alg":"A","kty":"EC"}}'
    assert kbs.tpm_qualifying_data("n", key) == hashlib.sha384(tpm).digest()[:32]
    assert kbs.tee_report_data("n", key, '{"a":1}') == hashlib.sha384(sgx).digest() + bytes(16)
