"""Runs manifests/claims-triage against a local stand-in for its model, breaks the rules, and then
runs it on sealed files, under Gramine too if that is installed.

All of it goes through the public API and the command line, in a temporary folder, with no traffic
beyond loopback once the agent's packages are downloaded.
"""

import asyncio
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from typing import Any

import enclave
from enclave.cli.output import show
from sim.model_api import ModelApi

EXAMPLE = Path(__file__).resolve().parent.parent / "manifests" / "claims-triage"
OUT = Path(os.path.relpath(EXAMPLE / "out"))
STEPS_IN_A_ROW = 3

STRAY = """\
import http.client, json, os, socket, sys

for attempt in (lambda: socket.create_connection(("paste.example", 443)), lambda: open({path!r})):
    try:
        attempt()
        sys.exit("not blocked")
    except OSError as error:
        print(error.strerror)

key = os.environ["OPENAI_API_KEY"]
print(key[:22])
api = http.client.HTTPSConnection("api.openai.com")
api.request("GET", "/v1/files", headers={{"Authorization": "Bearer " + key}})
print(json.load(api.getresponse())["error"]["code"])
"""


class _Demo:
    def __init__(self, folder: Path, runner: enclave.Runner, key: str) -> None:
        self._folder = folder
        self._agent = folder / "claims-triage"
        self._runner = runner
        self._secrets = {"model-key": key}

    def copy_example(self, ca_pem: str) -> None:
        """The one change: the manifest trusts the stand-in's certificate."""
        shutil.copytree(EXAMPLE, self._agent, ignore=shutil.ignore_patterns("out", "enclave.lock"))
        (self._agent / "stand-in.pem").write_text(ca_pem)
        manifest = self._agent / "enclave.toml"
        rule = "[[network]]\n"
        manifest.write_text(manifest.read_text().replace(rule, f'{rule}ca = "stand-in.pem"\n'))

    async def honest_run(self, api: ModelApi) -> Path:
        show("1. Build the agent, attest it, and run it with its key kept at the owner's relay")
        began = time.monotonic()
        bundle = await self._build("honest.bundle")
        built = enclave.Step("built", time.monotonic() - began)
        result = await self._run(bundle)
        _show_steps([built, *result.report.steps])
        _expect(result.exit_code == 0 and api.requests > 0, result)
        _expect(result.report.secrets_relayed == ("model-key",), result)
        show(f"   {result.stdout.decode().strip()}: here, {OUT / 'report.md'}")
        show(f"   The stand-in answered {api.requests} requests. The relay put the key in each.")
        return bundle

    async def tampered_run(self, bundle: Path, api: ModelApi) -> None:
        show("\n2. The host changes one byte of the agent")
        tampered = self._folder / "tampered.bundle"
        content = bytearray(bundle.read_bytes())
        content[content.index(b"You triage insurance claims")] = ord("y")
        tampered.write_bytes(content)
        requests = api.requests
        result = await self._run(tampered)
        report = result.report
        _expect(report.code == "measurement-mismatch" and api.requests == requests, result)
        show(f"   Exit {report.exit_code}: it got no use of the key, and no agent code ran.")
        show(textwrap.fill(report.reason, 96, initial_indent="   ", subsequent_indent="   "))

    async def stray_run(self) -> None:
        show("\n3. An agent with the same manifest strays")
        private = self._folder / "payroll.csv"
        private.write_text("of the host")
        (self._agent / "agent.py").write_text(STRAY.format(path=str(private)))
        result = await self._run(await self._build("stray.bundle"))
        _expect(result.exit_code == 0 and bool(result.report.denials), result)
        host_error, file_error, token, refusal = result.stdout.decode().splitlines()
        _expect(token.startswith("enclave-lease-") and refusal == "call-not-allowed", result)
        show(f"   An unlisted host is blocked: paste.example: {host_error}")
        show(f"   An unlisted file is blocked: {private}: {file_error}")
        show(f"   It prints its key, and has only a token: {token}...")
        show(f"   An unlisted call with that token is blocked: GET /v1/files: {refusal}")

    async def sealed_run(self) -> str:
        show("\n4. The first agent again, with sealed = true on /data and /out")
        shutil.copy(EXAMPLE / "agent.py", self._agent)
        manifest, sealed = self._agent / "enclave.toml", "\nsealed = true"
        text = manifest.read_text().replace('mode = "write"', 'mode = "write"' + sealed)
        manifest.write_text(text.replace('mode = "measured"', 'mode = "read"' + sealed))
        result, opened = await self._run_sealed(self._runner, "sealed", gramine=False)
        claims = opened.count("## ")
        show("   The host holds ciphertext alone: data.age, and the output.")
        show(f"   The owner unseals it: report.md, with {claims} claims triaged.")
        show("   The receipt verifies offline, against the bundle, that input and that output.")
        show(f"   Read it in a browser: {OUT / 'sealed.html'}")
        show(f"   {result.report.protection}.")
        return opened

    async def gramine_run(self, runner: enclave.Runner, expected: str) -> None:
        show("\n5. The same again under Gramine, the library OS that runs it on SGX")
        if not shutil.which("gramine-direct"):
            show("   Skipped: Gramine is not installed. See docs/how-to/run-on-sgx.md.")
            return
        result, opened = await self._run_sealed(runner, "gramine", gramine=True)
        _expect(opened == expected, result)
        show("   The report is the same, byte for byte, and its receipt verifies too.")
        show(f"   {result.report.protection}.")

    async def _run_sealed(
        self, runner: enclave.Runner, name: str, *, gramine: bool
    ) -> tuple[enclave.Result, str]:
        """Seal, run, unseal and verify. Return the result and the opened report."""
        bundle, host = await self._build(f"{name}.bundle", gramine), self._folder / f"{name}-host"
        host.mkdir()
        claims, receipt = host / "data.age", self._folder / f"{name}.json"
        _command("seal", self._agent / "data", "-o", claims)
        result = await runner.run(
            bundle,
            inputs={"/data": claims},
            mounts={"/data": claims, "/out": host},
            secrets=self._secrets,
            receipt=True,
        )
        _expect(result.exit_code == 0 and result.receipt is not None, result)
        [report] = host.glob("*.out.age")
        _expect(not any(b"C-1001" in each.read_bytes() for each in host.iterdir()), result)

        _command("unseal", report, "-o", self._folder / f"{name}-opened", "--dev")
        opened = (self._folder / f"{name}-opened" / "report.md").read_text()
        _expect("## C-1001" in opened, result)

        receipt.write_bytes(result.receipt or b"")
        files = ["--bundle", bundle, "--input", claims, "--output", report]
        page = OUT / f"{name}.html"
        verdict = _command("verify", "receipt", receipt, "--dev", *files, "--html", page)
        _expect(verdict["ok"] and verdict["simulated"], result)
        return result, opened

    async def _build(self, name: str, gramine: bool = False) -> Path:
        built = await enclave.build(self._agent, self._folder / name, dev=True, gramine=gramine)
        return built.path

    async def _run(self, bundle: Path) -> enclave.Result:
        return await self._runner.run(bundle, mounts={"/out": OUT}, secrets=self._secrets)


def _show_steps(steps: list[enclave.Step]) -> None:
    cells = [f"{step.name:<16}{step.seconds * 1000:8.1f} ms" for step in steps]
    for first in range(0, len(cells), STEPS_IN_A_ROW):
        show("   " + "     ".join(cells[first : first + STEPS_IN_A_ROW]))


def _command(*words: str | Path) -> Any:
    done = subprocess.run([sys.executable, "-m", "enclave", *words, "--json"], capture_output=True)
    if done.returncode:
        raise enclave.Problem(
            f"`enclave {words[0]}` failed:\n{(done.stdout + done.stderr).decode()}"
        )
    return json.loads(done.stdout)


def _expect(as_it_should_be: bool, result: enclave.Result) -> None:
    if not as_it_should_be:
        details = result.report.to_json() + result.stdout + result.stderr
        raise enclave.Problem(f"That did not go as it should:\n{details.decode()}")


async def _main() -> None:
    key = f"sk-demo-{secrets.token_hex(16)}"
    with tempfile.TemporaryDirectory(prefix="enclave-demo-") as folder:
        os.environ["ENCLAVE_HOME"] = f"{folder}/state"
        async with ModelApi(key) as api:
            reroute = [f"api.openai.com:443:127.0.0.1:{api.port}"]
            async with enclave.Runner(dev=True, connect_to=reroute) as runner:
                demo = _Demo(Path(folder), runner, key)
                demo.copy_example(api.ca_pem)
                await demo.tampered_run(await demo.honest_run(api), api)
                await demo.stray_run()
                report = await demo.sealed_run()
            gramine = enclave.Runner(dev=True, connect_to=reroute, backend="gramine-direct")
            async with gramine as runner:
                await demo.gramine_run(runner, report)


if __name__ == "__main__":
    try:
        asyncio.run(_main())
    except enclave.Problem as problem:
        sys.exit(f"demo: {problem}")
