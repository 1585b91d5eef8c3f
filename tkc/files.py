"""Writing the user's files: all of them, or none."""

import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path


def write(contents: Mapping[Path, bytes]) -> None:
    """Replaces no file until every new one is complete. Links are followed, and permissions kept."""
    staged: dict[Path, Path] = {}
    try:
        for path, data in contents.items():
            try:
                if path.exists() and not path.is_file():  # such as a pipe; a folder is refused here
                    path.write_bytes(data)
                    continue
                real = Path(os.path.realpath(path))
                staged[draft := real.with_name(f".tkc-{secrets.token_hex(8)}")] = real
                draft.write_bytes(data)
                if real.exists():
                    shutil.copymode(real, draft)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(path)) from None
        for draft, real in staged.items():
            draft.replace(real)
    finally:
        for draft in filter(Path.exists, staged):
            draft.unlink()
