"""Repeating the current warnings in the broker's log and its audit log."""

from attest.broker.core import Core
from attest.broker.http.handling import log
from attest.broker.leases.notices import Notice, current_notices
from attest.broker.store.schema import Queries

REPEAT_EVERY = 86400.0  # seconds


class Announcer:
    """Says each warning when it first holds, and then once a day."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._said: dict[Notice, float] = {}

    async def announce(self) -> None:
        """Call this every minute or so."""
        core, now = self._core, self._core.clock()
        self._said = {said: at for said, at in self._said.items() if abs(now - at) < REPEAT_EVERY}
        due = [notice for notice in await current_notices(core) if notice not in self._said]

        def record(db: Queries) -> None:
            for notice in due:
                core.record(db, "broker", "warning", {"warning": notice})

        for notice in due:
            log.warning("%s", notice.text)
        if due:
            await core.store.write(record)
            self._said |= dict.fromkeys(due, now)
