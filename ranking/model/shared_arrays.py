"""Large arrays that are shared between the processes of a host and isolated from the model directory.

Rewriting a memory-mapped file changes it under its readers. Truncating it, or deleting it on a network
drive, kills them with SIGBUS. So the mapped file is a copy in the temporary directory, named by its
checksum. Each process that maps a copy holds a shared lock on it, and unlocked copies are deleted.
"""

import fcntl
import hashlib
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

_finalisers: weakref.WeakKeyDictionary[mmap.mmap, Callable[[], None]] = weakref.WeakKeyDictionary()


def map_shared_array(path: Path, checksum: str) -> np.ndarray | None:
    """Return the array in the .npy file `path`, mapped from a shared copy whose SHA-256 is `checksum`.

    Return None if no such copy can be made, for example without a writable temporary directory.
    """
    try:
        copy_path = Path(tempfile.gettempdir()) / f"{_get_file_prefix()}{checksum}"
        file = _open_existing_copy(copy_path, checksum) or _create_copy(path, copy_path, checksum)
    except OSError:
        return None
    return _map_array(file) if file else None


def release_all() -> None:
    """Release all copies, for a process that will exit without running finalisers. The arrays stay valid."""
    for release in list(_finalisers.values()):
        release()


def hash_file(file: Any) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def _get_file_prefix() -> str:
    return f"warmstart-array-{os.getuid()}-"


def _open_existing_copy(copy_path: Path, checksum: str) -> IO[bytes] | None:
    """Return `copy_path` open and share-locked, if this user owns it and it matches `checksum`."""
    with suppress(OSError):
        file = _open_untrusted(copy_path)
        if os.fstat(file.fileno()).st_uid == os.getuid():  # another user could change it later
            fcntl.flock(file, fcntl.LOCK_SH)
            if hash_file(file) == checksum:
                return file
        file.close()
    return None


def _create_copy(path: Path, copy_path: Path, checksum: str) -> IO[bytes] | None:
    """Copy `path` to `copy_path` and return the copy open and share-locked, or None if `checksum` differs."""
    _delete_unlocked_copies()
    with path.open("rb") as source, tempfile.NamedTemporaryFile(prefix=_get_file_prefix()) as temporary_file:
        fcntl.flock(temporary_file, fcntl.LOCK_SH)
        shutil.copyfileobj(source, temporary_file, 1 << 20)
        if hash_file(temporary_file) != checksum:
            return None
        try:
            os.link(temporary_file.name, copy_path)
        except FileExistsError:  # another process created it first
            if existing := _open_existing_copy(copy_path, checksum):
                return existing
        return os.fdopen(os.dup(temporary_file.fileno()), "rb")


def _map_array(file: IO[bytes]) -> np.ndarray:
    file.seek(0)
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    # Copy-on-write, so that numba needs no read-only variant of each kernel.
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    _finalisers[mapping] = weakref.finalize(mapping, _release_copy, file)
    return np.frombuffer(mapping, dtype, offset=file.tell()).reshape(shape, order="F" if is_fortran else "C")


def _release_copy(file: IO[bytes]) -> None:
    with file:
        fcntl.flock(file, fcntl.LOCK_UN)  # the mapping's own descriptor would keep the lock
    _delete_unlocked_copies()


def _delete_unlocked_copies() -> None:
    for copy_path in Path(tempfile.gettempdir()).glob(f"{_get_file_prefix()}*"):
        with suppress(OSError), _open_untrusted(copy_path) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            copy_path.unlink()


def _open_untrusted(copy_path: Path) -> IO[bytes]:
    """Open `copy_path` without following symlinks or blocking: any user can put a link or a FIFO there."""
    return os.fdopen(os.open(copy_path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")
