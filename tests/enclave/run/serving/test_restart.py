"""SIGTERM drains a service, and after `kill -9` it comes back while its old lease is still live."""

import json
import shutil
import socket

import pytest

from tests.deployment import succeed
from tests.enclave.run.serving.test_rollout import WITH_STATE, memory, start
from tests.support import eventually

pytestmark = pytest.mark.slow


def begin_slow_request(runner, seconds):
    (connection := runner.connection()).request("GET", f"/slow/{seconds}")
    eventually(lambda: "slow\n" in runner.log.read_text())
    return connection


def is_refused(port):
    with socket.socket() as attempt:
        return attempt.connect_ex(("127.0.0.1", port)) != 0


def test_sigterm_finishes_requests_closes_idle_connections_and_then_checkpoints(shop):
    order = shop.order(one := memory(shop, "one"), options=WITH_STATE)
    runner = start(shop, one, order).ready()
    (idle := runner.connection()).request("POST", "/", "last")
    idle.getresponse().read()
    busy = begin_slow_request(runner, 4)  # longer than the agent's own grace
    runner.process.terminate()
    eventually(lambda: is_refused(runner.port))
    assert (runner.probe("/ready"), runner.probe("/live")) == (503, 200)
    reply = busy.getresponse()
    assert (reply.read(), reply.headers["Connection"]) == (b"last", "close")
    idle.sock.suppress_ragged_eofs = False  # so only TLS's own close reads as an end
    assert idle.sock.recv(1) == b""
    idle.close()
    report = runner.report()
    assert (report["outcome"], report["closed"]) == ("interrupted", True)
    assert start(shop, one, order).ready().ask() == "last"


def test_a_request_that_outlasts_the_drain_is_cut_and_the_run_still_closes(shop):
    bundle, _ = shop.build("hasty", "one", drain="0.5s")
    runner = shop.start(bundle).ready()
    busy = begin_slow_request(runner, 3600)
    assert runner.stop()["closed"]
    with pytest.raises(ConnectionError):
        busy.getresponse()


def test_after_kill_9_the_service_comes_back_from_its_checkpoint_but_no_twin_starts(shop):
    order = shop.order(one := memory(shop, "one"), options=WITH_STATE)
    first = start(shop, one, order).ready()
    first.ask("POST", "/kept", "kept")
    copy = shutil.copytree(shop.host / order, shop.host / "copy")
    for folder in (shop.host / order, copy):
        twin = shop.start(one[0], "--order", order, "--mount", f"/state={folder}")
        assert twin.report()["code"] == "order-full"
    first.process.kill()
    first.process.wait()
    assert [run["state"] for run in shop.runs_of(order)] == ["running"]
    second = start(shop, one, order, port=first.port).ready()
    assert second.ask() == "kept"
    assert [run["state"] for run in shop.runs_of(order)] == ["running", "never-closed"]

    shop.as_owner("broker", "receipt", "--interim", order, "-o", "interim.json")
    trust = ["--broker", shop.broker / "identity.json"]
    trust += ["--root", shop.broker / "simulated-root.pem", "--bundle", one[0]]
    verdict = shop.as_owner("verify", "receipt", "interim.json", "--interim", "--json", *trust)
    checkpoint = json.loads(verdict)["observed_by_broker"]["checkpoint"]
    assert checkpoint["lease"] == shop.runs_of(order)[1]["lease"]

    spare = start(shop, one, order, "--standby").ready("/ready-or-standby")
    succeed(shop.as_host("kill", json.loads(shop.as_host("ps", "--json").stdout)["runs"][0]["id"]))
    assert spare.ready().ask() == "kept"


def test_take_over_ends_the_lease_of_a_run_that_this_host_knows_nothing_of(shop):
    order = shop.order(one := shop.build("plain", "one"))
    shop.start(one[0], "--order", order).ready()
    shop.start(one[0], "--order", order, "--take-over").ready()
    assert [run["state"] for run in shop.runs_of(order)] == ["running", "never-closed"]
    ambiguous = shop.as_host("replace", one[0])
    assert (ambiguous.returncode, "Name one with --run" in ambiguous.stderr) == (2, True)
