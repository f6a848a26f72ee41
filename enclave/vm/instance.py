"""The run as the VM's runner serves it."""

from collections.abc import Callable
from pathlib import Path

# The supervisor needs these for the first lease. Here they load while the guest boots.
from attest.wire import keys, statements  # noqa: F401
from enclave.carrier import messages
from enclave.run.instance import Instance
from enclave.run.request import Request
from enclave.services import Run


class InnerInstance(Instance):
    """The host keeps a closing statement that no broker took, since the VM keeps nothing."""

    def __init__(self, run: Run, tell: Callable[[messages.News], None]) -> None:
        super().__init__(run)
        self._tell = tell

    def _keep_statement(self, request: Request, statement: str) -> list[Path]:
        self._tell(messages.Unclosed(self.supervisor.lease.id or "", statement))
        return [Path(messages.KEPT_BY_HOST)]
