"""TLS contexts for a key that is in memory. Python's `ssl` loads a key only from a path."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec


def tls_context(
    certificate: str,
    key: ec.EllipticCurvePrivateKey,
    *,
    root: str | None,
    is_server: bool,
    private_folder: str | None,
) -> ssl.SSLContext:
    """With `root`, the peer must show a certificate under it. Whose that is, is not checked here.

    `private_folder` is one that lies in enclave memory, where a pipe does not.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3  # which also hides both certificates
    context.check_hostname = False
    if is_server:
        context.num_tickets = 0  # a resumed session would skip the check of each certificate
    if root or not is_server:
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.load_verify_locations(cadata=root)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    with (
        _path_to(certificate.encode(), private_folder) as certificate_path,
        _path_to(
            key.private_bytes(*form, serialization.NoEncryption()), private_folder
        ) as key_path,
    ):
        context.load_cert_chain(certificate_path, key_path)
    return context


@contextmanager
def _path_to(data: bytes, private_folder: str | None) -> Iterator[str]:
    """A path that can be read once. No Python is sure to have `os.memfd_create`."""
    if private_folder:
        path = f"{private_folder}/{os.urandom(8).hex()}"
        with open(path, "xb") as file:
            file.write(data)
        try:
            yield path
        finally:
            os.unlink(path)
        return
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(data)
        yield f"/proc/self/fd/{reading}"
