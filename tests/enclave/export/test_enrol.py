"""What a pod needs of `enclave enrol`, beyond what `test_pods` shows."""

import json
import socket

import pytest

from tests.deployment import Deployment, succeed


@pytest.mark.slow
def test_enrolment_passes_a_dead_replica_and_is_not_satisfied_by_a_platform_alone(tmp_path):
    owner = Deployment(tmp_path)
    owner.as_owner("broker", "join-token", "-o", owner.host / "token")
    with socket.socket() as closed, owner.serving() as url:
        closed.bind(("127.0.0.1", 0))
        words = ["enrol", "--if-needed", "--token=token", "--name=node", "--json"]
        words += [f"--broker=127.0.0.1:{closed.getsockname()[1]}", f"--broker={url}"]
        said = [
            json.loads(succeed(owner.as_host(*words, *more))) for more in (["--no-tpm"], [], [])
        ]
    assert [(each["host"], each["pending"]) for each in said] == [
        (None, False),
        ("node", False),
        ("node", None),
    ]
