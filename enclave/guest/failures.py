"""Why the guest stops before, or instead of, running the agent."""


class Failure(Exception):
    """Never holds a secret's value: its text goes to the host."""

    exit_code = 125

    def __init__(self, code: str, cause: str, remedy: str = "") -> None:
        super().__init__(cause)
        self.code = code
        self.cause = cause
        self.remedy = remedy


class Outage(Failure):
    """No verdict was reached, so another attempt may succeed."""


class Refusal(Failure):
    """The broker said no, or was not the broker."""

    exit_code = 126


class HostFailure(Outage):
    """The runner could not do what was asked. The host chooses the text."""
