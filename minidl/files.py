"""Write a file so that it is never left half written."""

import os
import secrets
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

FilePath = str | os.PathLike[str]

PARTIAL = ".minidl-{}.partial"
ABANDONED_AFTER = 3600  # seconds
BLOCK = 2**20  # bytes


def write_atomically(path: FilePath, contents: bytes) -> None:
    """Whatever happens meanwhile, `path` ends up holding its old contents or all of the new."""
    try:
        _replace(Path(path).expanduser().resolve(), contents)
    except OSError as error:
        raise OSError(error.errno, f"cannot save {path}: {error.strerror}") from error


def check_writable(path: FilePath, size: int = 1) -> None:
    """Find out before a run, not after it, that a result of `size` bytes has nowhere to go."""
    target = Path(path).expanduser().resolve()
    try:
        if target.exists():
            target.open("r+b").close()
        # Only writing shows a quota or a limit on a file's size; the free space does not.
        with tempfile.TemporaryFile(dir=next(p for p in target.parents if p.exists())) as trial:
            for start in range(0, size, BLOCK):
                trial.write(bytes(min(BLOCK, size - start)))
            trial.flush()
            os.fsync(trial.fileno())
    except OSError as error:
        raise OSError(error.errno, f"cannot write there ({error.strerror})", str(path)) from None


def _replace(target: Path, contents: bytes) -> None:
    """Write beside the target, wait for the disk, and only then rename."""
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise OSError(13, "it exists, and is not a writable file")
    target.parent.mkdir(parents=True, exist_ok=True)
    _delete_abandoned(target.parent)
    partial = target.with_name(PARTIAL.format(secrets.token_hex(8)))
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # a private file stays private; there may be none yet
                shutil.copymode(target, partial)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # make the rename last too, on systems that can
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _delete_abandoned(folder: Path) -> None:
    """Delete what killed processes left half written."""
    for partial in folder.glob(PARTIAL.format("?" * 16)):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > ABANDONED_AFTER:
                partial.unlink()
