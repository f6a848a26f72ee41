"""The guest's first process. It attests, starts the agent, keeps its lease, and closes its run."""

import os
import resource
import signal
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from attest.wire import closing
from enclave.contract import layout
from enclave.contract.config import Config
from enclave.contract.messages import Ready, Starting
from enclave.guest import delivery
from enclave.guest.calls import answer_calls
from enclave.guest.child import Child
from enclave.guest.closing import close
from enclave.guest.console import Kept
from enclave.guest.failures import Failure, Refusal
from enclave.guest.handshake import Attester
from enclave.guest.link import TIMEOUT, RunnerLink, stop
from enclave.guest.renewal import Renewal, attest_first, give_back, with_retries
from enclave.guest.serving import ChildServer
from enclave.guest.tee import tee_of

if TYPE_CHECKING:
    from enclave.guest.preload.watch import Watch
    from enclave.guest.sealed.folders import SealedFolders
    from enclave.guest.service.choice import Service

# The child's server, its sealed console if it has one, and likewise the watch on its preloading.
Attendance = tuple[ChildServer, dict[str, Kept], "Watch | None"]


def supervise(config: Config, manifest: bytes, child: Child, attendance: Attendance) -> NoReturn:
    """See one run through."""
    try:
        _supervise(config, manifest, child, attendance)
    except Exception as error:  # noqa: BLE001 (a traceback could show the host a name or a value)
        with suppress(OSError):
            os.kill(child.pid, signal.SIGKILL)
        stop(Failure("guest-failed", f"The supervisor failed with {type(error).__name__}."))


def _supervise(config: Config, manifest: bytes, child: Child, attendance: Attendance) -> NoReturn:
    attester = Attester(config)
    server, kept, preloading = attendance
    calls = answer_calls(server.loop, attester, config)
    calls["checkpoint"] = lambda _: folders.checkpoints.make() if folders else None
    renewal = Renewal(attester, child.pid)
    try:
        with RunnerLink(timeout=None) as runner:  # in a pool, the order may take any time
            order = runner.ask(Ready())
            runner.socket.settimeout(TIMEOUT)
            if preloading:
                child.announce()
            host_args = _admitted(config, [str(word) for word in order["args"]])
            attester.job_id, attester.tee = order["job"], tee_of(order)
            attester.replaces = order.get("replaces", [])
            # A cold run attests while its child imports, unless that would show it a secret, or
            # use up a job that someone waits for. Those of the development broker cost nothing.
            is_ordered = order["job"] and order["needs_closing"]
            has_files = any(secret["file"] for secret in config["secrets"])
            if preloading and (preloading.has_ended or has_files or is_ordered):
                preloading.wait(host_args)
            attest_first(attester, runner, order.get("patience", 0), order.get("standby", False))
            if service := _service(config, attester):
                calls["caller"], renewal.then = service.caller, service.certify
                with_retries(service.certify)
            renewal.start()  # now, because a large input can take longer to open than a lease lasts
            added = [*(attester.job["args"] if attester.job else []), *host_args]
            if preloading:
                preloading.wait(added)
            folders = _open_sealed(config, attester, server)
            ending = _Ending(child.pid, service, kills=bool(folders and folders.outputs))
            runner.ask(Starting())
        if service:
            service.start()
    except Exception as error:
        renewal.stop()
        give_back(attester)
        if isinstance(error, Failure):
            stop(error)
        raise
    with suppress(BrokenPipeError):  # it was terminated meanwhile
        # The runner can cap a file's size only once it has seen the folders, after the fork.
        file_size = resource.getrlimit(resource.RLIMIT_FSIZE) if config["limits"]["disk"] else None
        child.start([*config["agent"]["args"], *added], delivery.variables, file_size)
    if preloading:
        preloading.release()

    code = server.run()
    assert code is not None  # noqa: S101 (it had no time limit)
    how, status = ending.of(code)
    if service:
        service.finish()
    renewal.note_agent_ended()
    outcome = closing.Outcome(
        ending=how, exit_status=status, inputs={}, outputs={}, failures=server.failures
    )
    if folders:
        folders.seal_outputs(kept, outcome)
    renewal.stop()
    close(attester, manifest, order, outcome)
    if status == 128 + signal.SIGKILL and code < 0:
        os.kill(os.getpid(), signal.SIGKILL)  # the runner tells that from an exit code
    os._exit(status)


def _admitted(config: Config, host_args: list[str]) -> list[str]:
    """The runner checks this too, but the runner belongs to the host."""
    if host_args and not config["agent"]["host_args"]:
        raise Failure("host-args", "The host passed arguments, and the manifest admits none.")
    return host_args


def _service(config: Config, attester: Attester) -> "Service | None":
    if config["listen"] or any(rule["agent"] for rule in config["network"]):
        from enclave.guest.service.choice import service_for  # only such a bundle has it

        return service_for(config, attester)
    return None


def _open_sealed(config: Config, attester: Attester, server: ChildServer) -> "SealedFolders | None":
    job = attester.job
    if any(folder["sealed"] for folder in config["files"]):
        from enclave.guest.sealed.folders import SealedFolders  # only such a bundle has pyrage

        folders = SealedFolders(config, attester, server)
        folders.open_inputs()
        return folders
    if job and (job["inputs"] or job["outputs"]):
        cause = "The job has sealed folders, and this bundle has none."
        raise Refusal("job-mismatch", cause, "Run the bundle that the job was made for.")
    return None


class _Ending:
    """Passes SIGTERM on to the agent once its callers are served, and works out how it ended.

    With `kills`, an agent that outstays its grace is killed here, so that its outputs are sealed.
    """

    def __init__(self, agent: int, service: "Service | None", *, kills: bool) -> None:
        self._service = service
        self._agent: int | None = agent
        self._kills = kills
        self._raised = self._killed = False
        signal.signal(signal.SIGTERM, self._drain)
        signal.signal(signal.SIGALRM, self._kill)
        signal.signal(signal.SIGUSR1, self._note_exception)

    def of(self, code: int) -> tuple[str, int]:
        """The ending and the exit status. `code` is negative after a signal."""
        self._agent = None
        if code == -signal.SIGTERM or (code == -signal.SIGKILL and self._killed):
            return closing.TERMINATED, 128 + signal.SIGTERM
        status = 128 - code if code < 0 else code
        if self._raised and code in (1, -signal.SIGINT):
            return closing.RAISED, status
        return closing.CRASHED if code < 0 else closing.EXITED, status

    def _drain(self, *_: object) -> None:
        service, self._service = self._service, None
        if service:
            service.drain(then=self._terminate)
        else:
            self._terminate()

    def _terminate(self) -> None:
        self._send(signal.SIGTERM)
        if self._kills:
            self._kills = False
            signal.setitimer(signal.ITIMER_REAL, layout.GRACE_SECONDS)

    def _kill(self, *_: object) -> None:
        self._killed = True
        self._send(signal.SIGKILL)

    def _note_exception(self, *_: object) -> None:
        self._raised = True

    def _send(self, number: int) -> None:
        if self._agent:
            with suppress(ProcessLookupError):
                os.kill(self._agent, number)
