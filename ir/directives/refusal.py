"""How a directive says no."""

from ..analysis.dependence import Conflict
from ..nodes import Buffer, For


class Refusal(Exception):
    """A rewrite that cannot be made. Whoever asked for it adds the place."""

    def __init__(self, message: str, hint: str = "", subject: For | Buffer | None = None) -> None:
        super().__init__(message)
        self.hint = hint
        self.subject = subject  # what to blame, where no directive is being applied


class Dependence(Refusal):
    """A rewrite that would reverse two accesses. The example is worked out only if it is shown."""

    def __init__(self, what: str, conflict: Conflict, subject: For | None = None) -> None:
        super().__init__(what, "these two accesses must stay in this order", subject)
        self.conflict = conflict

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.conflict}"
