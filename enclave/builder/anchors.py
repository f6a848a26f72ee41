"""Turns the `ca` files of network rules into trust anchors that vouch for their own hosts alone.

Clients look for roots in one list, whichever host they call. So each authority enters that list
with name constraints. A client trusts an anchor because it is in the measured list, and never
verifies its signature, so the build can add them without the authority's key.
"""

import json
import ssl
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path

from asn1crypto import x509 as asn1
from cryptography import x509

from attest.base.files import read_limited
from attest.base.inputs import decode_certificates
from attest.base.net.hosts import as_address, patterns_for
from attest.errors import BadInput

MAX_CA_BYTES = 2**20

# OpenSSL ends a chain only at a certificate that its own kind of key could have signed.
_SIGNATURE_FOR_KEY = {"rsa": "sha256_rsa", "rsassa_pss": "sha256_rsa", "ec": "sha256_ecdsa"}
_NO_NAME = x509.DNSName("enclave-runner.invalid")  # with no permitted name, any would pass
_ALL_ADDRESSES = [x509.IPAddress(ip_network(each)) for each in ("0.0.0.0/0", "::/0")]


def rule_anchors(files: Mapping[Path, Collection[str]], public_roots: bytes) -> list[bytes]:
    """The anchors as PEM. `files` has each `ca` file's hosts, spelt as in rules."""
    public = set(decode_certificates(public_roots, "the public roots")) if public_roots else set()
    found = [
        (path, der)
        for path in files
        for der in decode_certificates(read_limited(path, MAX_CA_BYTES, "a CA"), str(path))
        if der not in public  # a constrained copy would hide that root from other hosts
    ]
    hosts: dict[bytes, set[str]] = defaultdict(set)
    anchors = set()
    try:
        # A client tries just one anchor for an issuer, so that one needs all of the issuer's hosts.
        for path, der in found:
            hosts[_issuer_id(der)].update(files[path])
        for path, der in found:
            anchors.add(_anchor(asn1.Certificate.load(der), hosts[_issuer_id(der)], path))
    except (ValueError, TypeError, KeyError, x509.InvalidVersion, x509.DuplicateExtension):
        raise BadInput(f"A certificate in {path} is damaged.", "Copy it again.") from None
    return [ssl.DER_cert_to_PEM_cert(der).encode() for der in sorted(anchors)]


def _issuer_id(der: bytes) -> bytes:
    certificate = asn1.Certificate.load(der)
    return bytes(certificate.subject.dump() + certificate.public_key.dump())


def _anchor(certificate: asn1.Certificate, hosts: Collection[str], path: Path) -> bytes:
    names = [] if certificate.subject_alt_name_value is None else _server_names(certificate)
    if not _can_issue(certificate):
        # It vouches for the names that it bears, and is matched byte for byte.
        if others := [name for name in names if not _covers(hosts, name)]:
            raise BadInput(
                f"The server's certificate in {path} would also vouch for {', '.join(others)}.",
                f"To accept that, add ca_names = {json.dumps(others)} to its rule.",
            )
        if not names:
            raise BadInput(
                f"A certificate in {path} is no authority's, and has no subjectAltName.",
                "Give `ca` the authority that issued it, or issue it again with the host's name.",
            )
        return bytes(certificate.dump())
    if certificate.self_issued and any(_covers(hosts, n) or _covers([n], *hosts) for n in names):
        # OpenSSL accepts a self-signed server only if the anchor is the very same certificate.
        raise BadInput(
            f"The self-signed server certificate in {path} is also an authority, so its key could "
            "vouch for every host.",
            "Make it again, adding `-addext basicConstraints=critical,CA:FALSE` to `openssl req`, "
            "or have a separate authority issue it.",
        )
    return _constrained(certificate, _constraints(certificate, hosts, path))


def _server_names(certificate: asn1.Certificate) -> list[str]:
    extensions = x509.load_der_x509_certificate(certificate.dump()).extensions
    names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return [
        *(name.lower() for name in names.get_values_for_type(x509.DNSName)),
        *map(str, names.get_values_for_type(x509.IPAddress)),
    ]


def _can_issue(certificate: asn1.Certificate) -> bool:
    """Without basic constraints, OpenSSL still lets old forms of certificate issue others."""
    usage, basic = certificate.key_usage_value, certificate.basic_constraints_value
    if usage is not None and "key_cert_sign" not in usage.native:
        return False
    if basic is not None:
        return bool(certificate.ca)
    fields = certificate["tbs_certificate"]
    kinds = [extension["extn_id"].native for extension in fields["extensions"]]
    is_first_version = fields["version"].native == "v1" and certificate.self_issued
    return usage is not None or is_first_version or "netscape_certificate_type" in kinds


def _covers(patterns: Collection[str], *hosts: str) -> bool:
    """Whether one of `hosts`, which may be wildcards, lies wholly within `patterns`."""
    return any(pattern in patterns for host in hosts for pattern in patterns_for(host))


def _constraints(
    certificate: asn1.Certificate, hosts: Collection[str], path: Path
) -> x509.NameConstraints:
    """Permit `hosts`, as far as the authority's own constraints do."""
    own_permitted, own_excluded = _own_constraints(certificate)
    addresses = [x509.IPAddress(ip_network(host)) for host in sorted(hosts) if as_address(host)]
    # An IPv4 address counts as a name too, because OpenSSL takes it for one in a common name.
    names = [x509.DNSName(host.removeprefix("*")) for host in sorted(hosts) if ":" not in host]
    excluded: list[x509.GeneralName] = []
    for name in (name.value for name in names if name.value[0] != "."):
        # A permitted name takes in its subdomains, and an exclusion allows no exception.
        if _covers(hosts, f"*.{name}"):
            continue
        if below := sorted(host for host in hosts if host.endswith(f".{name}")):
            raise BadInput(
                f"An authority in {path} cannot vouch for {name} and {below[0]} without vouching "
                f"for all of *.{name}.",
                f'To accept that, add ca_names = ["*.{name}"] to its rule.',
            )
        excluded.append(x509.DNSName(f".{name}"))
    permitted_names = _common(names, own_permitted, x509.DNSName)
    permitted_addresses = _common(addresses, own_permitted, x509.IPAddress)
    others = [each for each in own_permitted if not isinstance(each, x509.DNSName | x509.IPAddress)]
    return x509.NameConstraints(
        [*(permitted_names or [_NO_NAME]), *permitted_addresses, *others],
        [*excluded, *([] if permitted_addresses else _ALL_ADDRESSES), *own_excluded] or None,
    )


def _own_constraints(
    certificate: asn1.Certificate,
) -> tuple[list[x509.GeneralName], list[x509.GeneralName]]:
    if certificate.name_constraints_value is None:
        return [], []
    extensions = x509.load_der_x509_certificate(certificate.dump()).extensions
    own = extensions.get_extension_for_class(x509.NameConstraints).value
    return own.permitted_subtrees or [], own.excluded_subtrees or []


def _common(
    ours: Iterable[x509.GeneralName], theirs: Iterable[x509.GeneralName], kind: type
) -> list[x509.GeneralName]:
    """The subtrees of one kind that both permit. Subtrees either nest or lie apart."""
    if not (limits := [each for each in theirs if isinstance(each, kind)]):
        return list(ours)
    pairs = [pair for one in ours for limit in limits for pair in ((one, limit), (limit, one))]
    return list(dict.fromkeys(inner for inner, outer in pairs if _lies_in(inner, outer)))


def _lies_in(inner: x509.GeneralName, outer: x509.GeneralName) -> bool:
    if isinstance(outer.value, IPv4Network | IPv6Network):
        return bool(
            inner.value.version == outer.value.version and inner.value.subnet_of(outer.value)
        )
    name, tree = inner.value.lower(), outer.value.lower()
    return bool(name == tree or name.endswith(f".{tree.removeprefix('.')}"))


def _constrained(certificate: asn1.Certificate, constraints: x509.NameConstraints) -> bytes:
    """The same name, key, serial number, dates and uses, as a root with these constraints.

    An intermediate becomes a root too. Left as it is, a client that accepts partial chains, as
    Python 3.13 does, would trust it with no constraint.
    """
    fields = certificate["tbs_certificate"]
    dropped = ("name_constraints", "authority_key_identifier", "basic_constraints")
    extensions = [each for each in fields["extensions"] if each["extn_id"].native not in dropped]
    basic = x509.BasicConstraints(ca=True, path_length=certificate.max_path_length)
    for value in (basic, constraints):
        content = asn1.ParsableOctetString(value.public_bytes())
        extensions.append(
            {"extn_id": value.oid.dotted_string, "critical": True, "extn_value": content}
        )
    algorithm = fields["signature"]
    if not certificate.self_issued:
        key = certificate.public_key.algorithm
        algorithm = {"algorithm": _SIGNATURE_FOR_KEY.get(key, key)}
    kept = ("serial_number", "validity", "subject", "subject_public_key_info")
    changed = {"version": "v3", "signature": algorithm, "issuer": fields["subject"]}
    anchor = {
        "tbs_certificate": {n: fields[n] for n in kept} | changed | {"extensions": extensions},
        "signature_algorithm": algorithm,
        "signature_value": certificate["signature_value"],
    }
    return bytes(asn1.Certificate(anchor).dump())
