"""The errors and warnings that users see, and the source positions they point at."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Span:
    """A stretch of one source line. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    width: int = 1
    text: str = field(default="", repr=False)  # the whole line


class Error(Exception):
    """The base of everything that tkc raises."""


class CompileError(Error):
    """A kernel or schedule that cannot be compiled."""

    def __init__(self, message: str, span: Span | None = None, hint: str = "") -> None:
        super().__init__(message, span, hint)
        self.message, self.span, self.hint = message, span, hint

    @property
    def line(self) -> int | None:
        return self.span.line if self.span else None

    @property
    def column(self) -> int | None:
        return self.span.column if self.span else None

    def __str__(self) -> str:
        lines = [f"error: {self.message}"]
        if span := self.span:
            indent = len(span.text[: span.column - 1].expandtabs(4))
            lines[0] = f"{span.file}:{span.line}:{span.column}: {lines[0]}"
            lines += [f"    {span.text.expandtabs(4)}", f"    {' ' * indent}{'^' * max(span.width, 1)}"]
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)


class ArgumentError(Error):
    """A call whose arguments do not fit the kernel."""


class BoundsError(Error):
    """An index that left its tensor on the device."""


class DeviceError(Error):
    """A missing or failing driver, or a device that cannot do what was asked."""


class PerformanceWarning(UserWarning):
    """The kernel is right, but much slower than it looks."""
