"""The commands of standing orders, and the units in docs/how-to/services/run-for-weeks.md."""

import argparse
import json
import re
import socket

import pytest

from enclave.cli import replace, run
from tests.deployment import succeed
from tests.enclave.export.test_units import complaints
from tests.enclave.run.serving.shop import free_port
from tests.support import REPOSITORY, enclave

pytestmark = pytest.mark.slow

PAGE = (REPOSITORY / "docs/how-to/services/run-for-weeks.md").read_text()
UNITS = dict(re.findall(r"```ini\n# /etc/systemd/system/(\S+)\n(.*?)```", PAGE, re.DOTALL))


def test_systemd_finds_no_fault_in_a_services_units(tmp_path):
    assert len(UNITS) == 2
    assert complaints(tmp_path, UNITS) == []
    misspelt = {name: text.replace("Backlog=", "Backlogs=") for name, text in UNITS.items()}
    assert "Backlogs" in "".join(complaints(tmp_path, misspelt))
    unit = UNITS["enclave-triage.service"].replace("\\\n", "")
    for key, command in (("ExecStart", run), ("ExecReload", replace)):
        command.configure(parser := argparse.ArgumentParser())
        parser.parse_args(re.findall(f"{key}=(.*)", unit)[0].split()[2:])


def test_an_order_is_managed_over_the_admin_listener(shop):
    shop.as_owner("broker", "credential", "add", "remote", "-o", "remote.json")
    one, two, listen = "a1" * 32, "b2" * 32, f"127.0.0.1:{free_port()}"

    def order(*words):
        where = "--admin", f"https://{listen}", "--credential", shop.owner / "remote.json"
        return enclave("broker", *where, "order", *words)

    with shop.serving("127.0.0.1:0", "--admin-listen", listen):
        terms = "--measurement", one, "--max-starts", "3/1h", "--", "--hidden"
        shop.build("plain", "one")  # whose grant requires no job
        made = succeed(created := order("create", "shop", *terms)).strip()
        assert "--require-job" in created.stderr
        shown = succeed(order("change", made, "--add", two, "--drop", one, "--max-bytes", "1KiB"))
        assert all(words in shown for words in (two, "3 per 1h", "1,024 bytes", "1, never shown"))
        assert one not in shown
        succeed(order("revoke", made))
        assert json.loads(succeed(order("list", "--json")))["orders"][-1]["state"] == "revoked"
        assert re.search("state +idle", succeed(order("resume", made)))
        for words, complaint in [
            (("change", made, "--max-starts", "3"), "Write 10/1h"),
            (("change", made), "Nothing is to be changed"),
            (("show", "0" * 32), "no such order"),
        ]:
            refused = order(*words)
            assert (refused.returncode, complaint in refused.stderr) == (2, True)


def test_a_host_that_misuses_the_options_is_told_before_anything_starts(shop):
    bundle, _ = shop.build("plain", "one")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for words, complaint in [
            (["--standby"], "Add --order"),
            (["--order", "0" * 32, "--job", "0" * 32], "not both"),
            (["--order", "../x"], "32 hex digits"),
            (["--health", "8080"], "--health '8080'"),
            (["--health", f"127.0.0.1:{taken.getsockname()[1]}"], "Cannot listen"),
        ]:
            refused = shop.as_host("run", bundle, "--broker", shop.url, *words)
            assert (refused.returncode, complaint in refused.stderr) == (125, True)
    assert "shop has no live run" in shop.as_host("replace", bundle).stderr


def refusal_of_a_batch_agent_made_to_listen(shop, *words):
    files = [{"path": "/out", "mode": "write"}]
    bundle, _ = shop.build("batch", "one", files=files, limits={"time": "10m"})
    own = "--order", "0" * 32, "--mount", f"/out={shop.host / 'out'}"
    refused = shop.as_host("run", bundle, "--broker", shop.url, *own, *words)
    assert refused.returncode == 125
    return refused.stderr


def test_no_order_keeps_a_service_running_that_its_time_limit_would_soon_end(shop):
    assert "every 600 s" in refusal_of_a_batch_agent_made_to_listen(shop)


def test_no_build_is_kept_where_the_agent_can_write(shop):
    refusal = refusal_of_a_batch_agent_made_to_listen(shop, "--fall-back", shop.host / "out/last")
    assert "which the agent can write to as /out" in refusal
