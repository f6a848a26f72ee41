"""The TLS that guest and broker speak."""

import ssl


def narrow(context: ssl.SSLContext) -> None:
    """TLS 1.3 with X25519. Left to choose, OpenSSL may try P-384 first: slower, and a trip more."""
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.set_ecdh_curve("X25519")
    except (ssl.SSLError, ValueError):
        return  # Debian 12's Python cannot name that curve, but offers it among its defaults
