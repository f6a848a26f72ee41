"""The three ways in which an operation fails. Each says its cause and, where known, the remedy."""


class Problem(Exception):
    """A failure that can be shown to a user as it is. It never holds a secret's value."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}" if self.remedy else self.cause


class BadInput(Problem):
    """A file, argument or request cannot be used."""


class Unavailable(Problem):
    """The machine, or a service, lacks something that is needed."""


class Refused(Problem):
    """Evidence or a request was understood and turned down. `code` is stable, for programs."""

    def __init__(self, code: str, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.args = (code, cause, remedy)
        self.code = code
        self._whole: Refused | None = None

    @property
    def whole(self) -> "Refused":
        """The refusal with its full reason, which is for the owner."""
        return self._whole or self


class Withheld(Refused):
    """A refusal whose message leaves out what its caller may not learn."""

    def __init__(self, whole: Refused, cause: str, remedy: str = "") -> None:
        super().__init__(whole.code, cause, remedy)
        self._whole = Refused(whole.code, whole.cause, whole.remedy)


def other_format(what: object, found: object, known: object) -> BadInput:
    """The error for something stored in a format that this release does not read."""
    return BadInput(
        f"{what} has format {found}; this release reads {known}.", "Upgrade enclave-runner."
    )
