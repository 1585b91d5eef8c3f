"""The `%%tk` cell magic, which `%load_ext tkc` adds to IPython and Jupyter."""

import shlex
from collections.abc import Callable
from typing import Protocol

from .ir.errors import CompileError
from .module import Module


class Shell(Protocol):
    user_ns: dict[str, object]

    def register_magic_function(self, func: Callable[[str, str], None], magic_kind: str, magic_name: str) -> None: ...


def load_ipython_extension(shell: Shell) -> None:
    def tk(line: str, cell: str) -> None:
        """Defines the cell's kernels in the notebook. `%%tk Half=bf16` overrides a constant."""
        from IPython.core.error import UsageError  # shown without a traceback

        try:
            settings = [word.partition("=") for word in shlex.split(line)]
        except ValueError as error:
            raise UsageError(f"%%tk: {error}") from None
        if not all(equals for _, equals, _ in settings):
            raise UsageError("%%tk takes only NAME=VALUE, to override a constant")
        try:
            # The newline stands for the `%%tk` line, so that line numbers are those of the cell.
            module = Module(f"\n{cell}", "<cell>", None, {name: value for name, _, value in settings})
        except CompileError as error:
            raise UsageError(str(error)) from None
        shell.user_ns.update(module.kernels)

    shell.register_magic_function(tk, "cell", "tk")
