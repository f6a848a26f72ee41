"""The states of a run. An agent runs only by way of a lease that the broker signed."""

from enum import StrEnum


class State(StrEnum):
    BOOTING = "booting"
    WAITING = "waiting"  # the guest is up, and has no order yet
    ATTESTING = "attesting"
    ATTESTED = "attested"
    RUNNING = "running"


# For each state: the messages that the guest may send, and the state that each leads to.
TRANSITIONS: dict[State, dict[str, State]] = {
    State.BOOTING: {"ready": State.WAITING},
    State.WAITING: {},
    State.ATTESTING: {
        **dict.fromkeys(("step", "tpm-quote", "sgx-quote", "stopped"), State.ATTESTING),
        "lease": State.ATTESTED,
    },
    State.ATTESTED: {
        **dict.fromkeys(("step", "tpm-quote", "sgx-quote", "stopped", "lease"), State.ATTESTED),
        "fingerprints": State.ATTESTED,
        "starting": State.RUNNING,
    },
    State.RUNNING: dict.fromkeys(
        (
            "step",
            "tpm-quote",
            "sgx-quote",
            "stopped",
            "lease",
            "fingerprints",
            "closed",
            "unclosed",
        ),
        State.RUNNING,
    ),
}
