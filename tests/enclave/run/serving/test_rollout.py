"""A new build rolls out under load with no failed request, and a bad one takes nothing down."""

import json
import shutil
import socket

import pytest

from tests.deployment import succeed
from tests.enclave.run.serving.shop import STATE, Load
from tests.support import eventually

pytestmark = pytest.mark.slow

WITH_STATE = ("--output", "/state")


def memory(shop, build, backend="sim"):
    return shop.build(f"memory-{backend}", build, files=STATE, backend=backend)


def start(shop, build, order, *words, **options):
    state = f"/state={shop.host / order}"
    return shop.start(build[0], "--order", order, "--mount", state, *words, **options)


def test_a_build_with_no_state_starts_beside_the_old_one(shop):
    one, two, crashes = (shop.build("plain", each) for each in ("one", "two", "crashes"))
    order = shop.order(one, two, crashes, options=["--max-leases", "2"])
    runner = shop.start(one[0], "--order", order).ready()
    with Load(runner) as load:
        failed = shop.as_host("replace", crashes[0])
        assert failed.returncode == 1
        assert all(words in failed.stderr for words in ("status 7", "The old one still serves"))
        answer = json.loads(succeed(shop.as_host("replace", two[0], "--json")))
    assert load.failures == []
    assert (load.builds[0], load.builds[-1]) == ("one", "two")
    assert answer["runs"][0]["measurement"] == two[1]
    assert "standing by" not in runner.log.read_text()
    assert [run["state"] for run in shop.runs_of(order)] == ["running", "closed", "closed"]
    assert runner.stop()["denials"] == []  # though its probes were answered all along


def test_a_build_with_state_takes_over_while_callers_wait_and_no_write_is_lost(shop):
    backend = "gramine-direct" if shutil.which("gramine-direct") else "sim"
    one, two = memory(shop, "one", backend), memory(shop, "two", backend)
    order = shop.order(one, options=WITH_STATE)
    runner = start(shop, one, order, "--backend", backend).ready()
    with Load(runner) as load:
        refused = shop.as_host("replace", two[0])
        assert refused.returncode == 1
        assert all(words in refused.stderr for words in ("--add", "The old one still serves"))
        assert len(shop.runs_of(order)) == 1
        shop.admin("change_order", order, add=[two[1]])
        succeed(shop.as_host("replace", two[0]))
        shop.admin("change_order", order, drop=[one[1]])
    assert load.failures == []
    assert (load.builds[0], load.builds[-1]) == ("one", "two")
    assert sorted(runner.ask().split()) == sorted(load.written)


@pytest.mark.parametrize(("bad", "why"), [("crashes", "status 7"), ("hangs", "not ready within")])
def test_the_old_build_comes_back_if_the_new_one_fails_after_the_handover(shop, bad, why):
    one, broken = memory(shop, "one"), memory(shop, bad)
    order = shop.order(one, broken, options=WITH_STATE)
    current = shutil.copy(one[0], shop.host / "current.bundle")
    runner = start(shop, [current], order).ready()
    shutil.copy(broken[0], current)  # so the old build's file is gone
    with Load(runner) as load:
        failed = shop.as_host("replace", current, "--timeout", "6s" if bad == "hangs" else "2m")
    assert failed.returncode == 1
    assert why in failed.stderr
    assert (load.failures, {*load.builds}) == ([], {"one"})
    assert sorted(runner.ask().split()) == sorted(load.written)
    assert [run["measurement"] for run in shop.runs_of(order)] == [one[1], broken[1], one[1]]


def test_a_restart_on_systemds_socket_fails_no_request(shop):
    one, two = memory(shop, "one"), memory(shop, "two")
    order = shop.order(one, two, options=WITH_STATE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        first = start(shop, one, order, listener=listener)
        with Load(first) as load:
            assert first.stop()["closed"]
            second = start(shop, two, order, listener=listener).ready()
        assert (load.failures, load.builds[-1]) == ([], "two")
        assert sorted(second.ask().split()) == sorted(load.written)


def test_a_new_pod_holds_callers_and_falls_back_if_its_build_cannot_start(shop):
    one, two, crashes = (memory(shop, each) for each in ("one", "two", "crashes"))
    order = shop.order(one, crashes, options=WITH_STATE)
    words = "--standby", "--fall-back", (copy := shop.host / order / ".last-served.bundle")

    def roll_out(load, build):
        old, new = load.runner, start(shop, build, order, *words).ready("/ready-or-standby")
        assert (new.probe("/ready"), new.probe("/live"), new.probe("/other")) == (503, 200, 404)
        load.runner = new
        assert old.stop()["closed"]
        load.goes_on()
        return new

    with Load(start(shop, one, order, *words).ready()) as load:
        eventually(copy.exists)
        assert start(shop, two, order, *words).report()["code"] == "order-mismatch"
        assert "takes its place. It exited with status 7" in roll_out(load, crashes).log.read_text()
        assert {*load.builds} == {"one"}
        shop.admin("change_order", order, add=[two[1]])
        last = roll_out(load, two)
    assert (load.failures, load.builds[-1]) == ([], "two")
    assert sorted(last.ask().split()) == sorted(load.written)
    began = [run["measurement"] for run in reversed(shop.runs_of(order))]
    assert began == [each[1] for each in (one, crashes, one, two)]
    eventually(lambda: copy.read_bytes() == two[0].read_bytes())
