"""No broker accepts the bundle of a learning run."""

import asyncio
import shutil

import pytest

from attest.identity import BrokerIdentity
from enclave.host.identity import Enrolment
from enclave.learn.tree import build_for_learning
from enclave.manifest import load_manifest
from tests.agents import write_agent
from tests.deployment import Deployment
from tests.support import enclave

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learning")
    secrets = [{"name": "key", "env": "KEY"}]
    manifest = write_agent(
        folder / "a", "print('ran')", secrets=secrets, attestation={"tpm": False}
    )
    return asyncio.run(build_for_learning(load_manifest(manifest), folder / "learning.bundle"))


def test_the_development_broker_refuses_it(built):
    done = enclave("run", built.path, "--dev", env={"KEY": "value"})
    assert (done.returncode, done.stdout) == (125, "")
    assert "pins another broker" in done.stderr


def test_an_owners_broker_refuses_it_even_if_policy_names_its_measurement(built, tmp_path):
    site = Deployment(tmp_path)
    refused = enclave("broker", "allow", built.path, "--dir", site.broker)
    assert (refused.returncode, "The bundle pins broker" in refused.stderr) == (1, True)

    grant = f'[[grant]]\nagent = "probe"\nmeasurements = ["{built.measurement}"]\ntpm = false\n'
    (site.owner / "policy.toml").write_text(site.as_owner("broker", "policy", "show") + grant)
    site.as_owner("broker", "policy", "set", "policy.toml")
    with site.serving() as url:
        site.enrol(url)
        # The host's enrolment is filed under the learning identity too, so the guest is launched.
        identities = BrokerIdentity.load(site.broker / "identity.json"), built.config.broker
        shutil.copytree(*(Enrolment(site.host / "state", each).folder for each in identities))
        done = site.as_host("run", built.path, "--broker", url, "--report", "report.json")
    assert (done.returncode, done.stdout) == (126, "")
    assert '"code": "impostor-broker"' in (site.host / "report.json").read_text()
