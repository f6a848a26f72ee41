"""The manifests in the providers' how-to pages, which these tests use as they are printed."""

import re
import textwrap
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

from tests.agents import write_agent
from tests.attest.relay.support import UPSTREAM_CA
from tests.support import REPOSITORY

SDKS = REPOSITORY / ".cache" / "sdks"
AGENTS = Path(__file__).parent / "agents"

PRINTED = [
    tomllib.loads(textwrap.dedent(block))
    for page in sorted((REPOSITORY / "docs" / "how-to" / "providers").glob("*.md"))
    for block in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)
]
SECRETS = {secret["name"]: secret for each in PRINTED for secret in each.get("secrets", ())}
[VARIABLES] = [each["agent"]["env"] for each in PRINTED if "agent" in each]


def write_manifest(folder, secrets, *, files=None, **agent):
    """A manifest with these secrets, which trusts the stand-ins' CA for their hosts."""
    hosts = {secret["relay"]["host"] for secret in secrets}
    for relay in (secret["relay"] for secret in secrets):
        if relay.get("kind") in ("oauth2", "google"):
            hosts.add(urlsplit(relay.get("token_url", "//oauth2.googleapis.com")).hostname)
    return write_agent(
        folder,
        agent={"env": VARIABLES, **agent},
        files_in_folder={"ca.pem": UPSTREAM_CA.certificate_pem, **(files or {})},
        network=[{"host": host, "ca": "ca.pem"} for host in sorted(hosts)],
        secrets=secrets,
        attestation={"tpm": False},
    )
