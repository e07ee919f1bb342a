"""Checked downloads, and unpacking them safely."""

import os
import shutil
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO

MAX_UNPACKED = 2**31


def cache_folder() -> Path:
    """Where downloads are kept: MINIDL_CACHE, or else the user's cache folder."""
    import pooch

    return Path(os.environ.get("MINIDL_CACHE") or pooch.os_cache("minidl")).expanduser()


def local_copy(name: str) -> Path | None:
    root = os.environ.get("MINIDL_DATA")
    return path if root and (path := Path(root, name).expanduser()).exists() else None


def download(url: str, sha256: str | None, name: str) -> Path:
    """The file `name` under MINIDL_DATA, as it is; or else in the cache, fetched once and checked.

    With `sha256=None`, checking the contents is left to the caller.
    """
    return local_copy(name) or retrieve(url, sha256, cache_folder() / name)


def retrieve(url: str, sha256: str | None, path: Path) -> Path:
    import pooch

    fetcher = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=2**16)
    try:
        pooch.retrieve(url, sha256 and f"sha256:{sha256}", path.name, path.parent, None, fetcher)
    except OSError as error:
        response = getattr(error, "response", None)
        cause = error.strerror or type(error).__name__
        cause = cause if response is None else f"HTTP {response.status_code}"
        raise OSError(f"cannot download {url} ({cause}): get it and save it as {path}") from error
    except ValueError as error:
        raise OSError(f"{url} was discarded: its SHA-256 checksum is not {sha256}") from error
    return path


def unpack(archive: Path, folder: Path) -> None:
    """Extract a zip or tar file. A link, or a name that leads out of `folder`, is refused."""
    total = 0
    try:
        for name, size, source in _members(archive):
            parsed = PureWindowsPath(name)  # understands both kinds of slash, and drives
            if source is None or parsed.anchor or ".." in parsed.parts or ":" in name:
                raise ValueError(f"refusing {archive}: its member {name!r} is unsafe")
            if (total := total + size) > MAX_UNPACKED:
                raise ValueError(f"refusing {archive}: it unpacks to over {MAX_UNPACKED:,} bytes")
            path = folder.joinpath(*parsed.parts)
            path.parent.mkdir(parents=True, exist_ok=True)
            with source, path.open("wb") as target:
                shutil.copyfileobj(source, target)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{archive} is damaged: delete it and try again") from error


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    """Name, size and contents (None for a link or a device) of everything but folders."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    yield entry.filename, entry.file_size, zipped.open(entry)
    else:
        with tarfile.open(archive) as tar:
            for item in tar:
                if not item.isdir():
                    yield item.name, item.size, tar.extractfile(item) if item.isfile() else None
