"""Lets the requests that are under way finish, before the agent is told to stop."""

import asyncio
from collections.abc import Collection

from enclave.guest.service.endpoint import Connection
from enclave.guest.service.turns import IDLE_SECONDS, STREAM_SECONDS

_LOOK_SECONDS = 0.02


async def drain(connections: Collection[Connection], seconds: float) -> None:
    """Wait up to `seconds` until no caller's connection is busy, and close those that are idle.

    Call it once no new caller can arrive. What stays open is the agent's to end.
    """
    clock = asyncio.get_running_loop().time
    deadline = clock() + seconds
    silent_since: dict[Connection, tuple[int, float]] = {}
    while True:
        now, is_busy = clock(), False
        callers = [each for each in connections if not each.route]
        for each in callers:
            each.turns.is_draining = True
            pieces, since = silent_since.get(each, (-1, now))
            if pieces != each.turns.pieces or (each.pump and each.pump.is_stalled):
                silent_since[each] = each.turns.pieces, (since := now)
            patience = each.turns.patience() if each.pump else STREAM_SECONDS  # for a handshake
            is_busy |= now - since < patience
        if not is_busy or now >= deadline:
            break
        await asyncio.sleep(_LOOK_SECONDS)
    for each in callers:
        if each.pump and not each.pump.is_stalled and each.turns.patience() == IDLE_SECONDS:
            if each.turns.pieces:
                each.pump.finish()
            else:  # the host may be holding its bytes back, so it must not read as an empty stream
                each.pump.close()
