"""What files need on Windows: waiting for other programs, and carrying an ACL over."""

import ctypes
import struct
import sys
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_DACL = 4  # the part of a security descriptor that says who may use the file
_NOT_SUPPORTED = 1, 50  # the error codes of a file system that has no ACLs
_ALLOWS, _DENIES = 0, 1
_READS = 0x9000_0001  # GENERIC_READ, GENERIC_ALL or FILE_READ_DATA
SECONDS_FOR_READERS, SECONDS_FOR_RENAMING = 5.0, 0.5


def when_free(action: Callable[[], T], seconds: float) -> T:
    """Open or rename a file, and on Windows try again for a while if that is denied.

    Windows cannot replace a file that any program, such as a virus scanner, has open. Nor can it
    open a file at the moment when it is being replaced.
    """
    deadline = time.monotonic() + seconds
    while True:
        try:
            return action()
        except PermissionError as error:
            if sys.platform != "win32":
                raise
            if time.monotonic() > deadline:
                error.strerror = f"{error.strerror}; if another program has it open, close it there"
                raise
            time.sleep(0.002)


def acl_of(path: str) -> bytes:
    """The file's access control list, as a security descriptor. It is empty if there is none."""
    descriptor, size = ctypes.create_string_buffer(1 << 17), ctypes.c_uint32()
    _call("GetFileSecurityW", path, descriptor, len(descriptor), ctypes.byref(size))
    return ctypes.string_at(descriptor, size.value)


def set_acl(path: str, acl: bytes) -> None:
    """Give the file this list. Changing one takes a right that writing does not."""
    if acl and acl != acl_of(path):
        _call("SetFileSecurityW", path, acl)


def has_readers_beyond(acl: bytes, other: bytes) -> bool:
    """Whether `acl` may let somebody read whom `other` does not."""
    allowed, denied = (_accounts(acl, kind) for kind in (_ALLOWS, _DENIES))
    return not (allowed <= _accounts(other, _ALLOWS) and denied >= _accounts(other, _DENIES))


def _accounts(acl: bytes, wanted: int) -> set[bytes]:
    """The ids of the users and groups that the list allows, or denies, to read."""
    accounts: set[bytes] = set()
    if start := int.from_bytes(acl[16:20], "little"):
        (count,), at = struct.unpack_from("<H", acl, start + 4), start + 8
        for _ in range(count):
            kind, _, size, rights = struct.unpack_from("<BBHI", acl, at)
            if kind == wanted and rights & _READS:
                accounts.add(acl[at + 8 : at + size])
            at += size
    return accounts


def _call(function: str, path: str, *arguments: object) -> None:
    if sys.platform == "win32":
        library = ctypes.WinDLL("advapi32", use_last_error=True)
        succeeded = library[function](path, _DACL, *arguments)
        if not succeeded and (code := ctypes.get_last_error()) not in _NOT_SUPPORTED:
            raise ctypes.WinError(code)
