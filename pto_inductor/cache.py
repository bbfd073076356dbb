"""The disk cache: kernel sources, built libraries, graphs' groupings, host programs and tuning records.

Entries appear by an atomic rename and are checked when they are read, so a damaged entry is a miss and
deleting one is always safe. Where the folder cannot be used, a temporary one serves until the process ends.
"""

from __future__ import annotations

import atexit
import errno
import functools
import hashlib
import io
import os
import pickle
import shutil
import stat
import tempfile
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import filelock
import platformdirs

SOURCES = "sources"
LIBRARIES = "libraries"
GROUPINGS = "groupings"
PROGRAMS = "programs"
RECORDS = "records"

_DISK_FAULTS = (
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOSPC,
    errno.EDQUOT,
    errno.ENOTDIR,
    errno.EEXIST,
)
_DIGEST_LENGTH = 24
_DIGEST = "[0-9a-f]" * _DIGEST_LENGTH
# The folder may be one that holds other files too, so only these are entries.
_NAMES = {
    SOURCES: f"{_DIGEST}.*",
    LIBRARIES: f"{_DIGEST}.so",
    GROUPINGS: f"{_DIGEST}.bin",
    PROGRAMS: f"{_DIGEST}.bin",
    RECORDS: "*.json",
}
_SEAL_BYTES = hashlib.sha256().digest_size
T = TypeVar("T")


@dataclass(frozen=True)
class Entry:
    kind: str  # SOURCES, LIBRARIES, GROUPINGS, PROGRAMS or RECORDS
    path: Path
    bytes: int


def root() -> Path:
    """Where the cache is asked to be. It may not exist yet."""
    chosen = os.environ.get("PTO_CACHE_DIR") or platformdirs.user_cache_dir("pto_inductor")
    return Path(chosen).expanduser().absolute()


def digest(*parts: str) -> str:
    """A file name that stands for `parts`."""
    return hashlib.sha256("\0".join(parts).encode("utf-8", "surrogatepass")).hexdigest()[:_DIGEST_LENGTH]


@functools.cache
def code_digest() -> str:
    """Of this package. Finer than the version, which stays the same while a checkout is edited."""
    code = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        code.update(path.read_bytes())
    return code.hexdigest()


def write(kind: str, name: str, data: bytes) -> Path:
    """Make `data` the entry `name`, and return its path."""

    def write_in(folder: Path) -> Path:
        if _read_private(folder / name) != data:
            _replace(folder / name, data)
        return folder / name

    return _in_usable_folder(kind, write_in)


def read(kind: str, name: str) -> bytes | None:
    """What `write` stored, or None."""
    found = _read_private(root() / kind / name)
    if found is None and _temporary_root.cache_info().currsize:
        return _read_private(_temporary_root() / kind / name)
    return found


def store_text(text: str, suffix: str = ".py") -> Path:
    """Keep `text` in a file named after its hash, and return the path."""
    return write(SOURCES, digest(text) + suffix, text.encode())


def remembered(
    kind: str, key: str, make: Callable[[], T], shared: Sequence[Any] = (), only_shared: tuple[type, ...] = ()
) -> T:
    """What `make` gave under this key in an earlier process, or else what it gives now.

    It may refer to the objects in `shared`, which go by their places. It is not kept if it holds any other
    object of a type in `only_shared`, or one that cannot be pickled.
    """
    name = f"{key}.bin"
    try:
        return _Unpickler(zlib.decompress(read(kind, name) or b""), shared).load()
    except zlib.error:  # missing, or damaged: compression brings a checksum
        pass
    made, pickled = make(), io.BytesIO()
    try:
        (_Pickler(pickled, shared, only_shared) if shared else pickle.Pickler(pickled)).dump(made)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
        return made
    write(kind, name, zlib.compress(pickled.getvalue(), 1))
    return made


def library(key: str, build: Callable[[Path], bytes]) -> Path:
    """The shared library `key`. On a miss, one process calls `build` with a scratch folder to get its bytes.

    A library ends in a hash of its key and contents, which loaders ignore.
    """
    name = f"{key}.so"

    def seal(contents: bytes) -> bytes:
        return hashlib.sha256(key.encode() + contents).digest()

    def is_sound(path: Path) -> bool:
        data = _read_private(path)
        return data is not None and data[-_SEAL_BYTES:] == seal(data[:-_SEAL_BYTES])

    def build_in(folder: Path) -> Path:
        # The system drops the lock of a process that is killed.
        with filelock.FileLock(folder / f".{key}.lock", mode=0o600):
            if not is_sound(folder / name):
                scratch = folder / f".build-{key}"
                shutil.rmtree(scratch, ignore_errors=True)  # what a killed process left
                try:
                    contents = build(_private_folder(folder, scratch.name))
                finally:
                    shutil.rmtree(scratch, ignore_errors=True)
                _replace(folder / name, contents + seal(contents))
        return folder / name

    path = root() / LIBRARIES / name
    return path if is_sound(path) else _in_usable_folder(LIBRARIES, build_in)


def entries() -> list[Entry]:
    return [
        Entry(kind, path, path.stat().st_size)
        for kind, pattern in _NAMES.items()
        for path in sorted((root() / kind).glob(pattern))
        if path.is_file()
    ]


def clear(records: bool = False) -> list[Entry]:
    """Delete the entries, but tuning records only if asked. Returns what was deleted."""
    deleted = [entry for entry in entries() if records or entry.kind != RECORDS]
    for entry in deleted:
        entry.path.unlink(missing_ok=True)
    for lock in (root() / LIBRARIES).glob(f".{_DIGEST}.lock"):
        lock.unlink(missing_ok=True)
    return deleted


def is_own(folder: Path) -> bool:
    """For a folder that torch made, with whatever rights the umask gave the user's group."""
    status = folder.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & stat.S_IWOTH


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, shared: Sequence[Any], only_shared: tuple[type, ...]) -> None:
        super().__init__(file)
        self._places = {id(part): place for place, part in enumerate(shared)}
        self._only_shared = only_shared

    def persistent_id(self, part: Any) -> int | None:
        place = self._places.get(id(part))
        if place is None and isinstance(part, self._only_shared):
            raise pickle.PicklingError(f"a {type(part).__name__} is not among those shared")
        return place


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, shared: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._shared = shared

    def persistent_load(self, place: int) -> Any:
        return self._shared[place]


def _read_private(path: Path) -> bytes | None:
    """The bytes of an entry, unless it is missing or somebody else could have written it."""
    try:
        if all(_is_private(part) for part in (path, path.parent, path.parent.parent)):
            return path.read_bytes()
    except OSError:
        pass
    return None


def _is_private(path: Path) -> bool:
    status = path.stat()
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _replace(path: Path, data: bytes) -> None:
    handle, partial = tempfile.mkstemp(prefix=".partial-", dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _private_folder(base: Path, kind: str) -> Path:
    for folder in (base, base / kind):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(folder):
            raise PermissionError(errno.EPERM, "other users can write to it", str(folder))
    return base / kind


def _in_usable_folder(kind: str, action: Callable[[Path], Path]) -> Path:
    try:
        return action(_private_folder(root(), kind))
    except OSError as error:
        if error.errno not in _DISK_FAULTS:
            raise
        # One text and one place, so that Python shows it once.
        warnings.warn(
            f"pto_inductor cannot use its cache in {root()}: {error.strerror}. Kernels will be built again "
            "in each process. Set PTO_CACHE_DIR to a folder that only you can write to.",
            stacklevel=1,
        )
    return action(_private_folder(_temporary_root(), kind))


@functools.cache
def _temporary_root() -> Path:
    folder, owner = tempfile.mkdtemp(prefix="pto_inductor-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not in a forked child, whose parent still needs it
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
