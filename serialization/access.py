"""Who may read and write a file, carried over to the file that replaces it."""

import errno
import os
import stat
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO

from mindlayers.serialization import windows

if sys.platform != "win32":
    import pwd

_ACL = "system.posix_acl_access"
_ACL_USER, _ACL_OWN_GROUP, _ACL_GROUP = 0x02, 0x04, 0x08
# These describe a file's content, so they would be false of its successor.
_NOT_CARRIED = "security.capability", "security.evm", "security.ima"
_READ, _WRITE = 4, 2

Right = tuple[str, int, int]  # "user", "group" or "everyone"; its id; and _READ or _WRITE


@dataclass(frozen=True)
class Access:
    mode: int
    owner: int
    group: int
    attributes: dict[str, bytes] = field(default_factory=dict)  # the ACL is among them

    @classmethod
    def of(cls, file: str | int) -> "Access":
        status = os.stat(file)
        attributes = {}
        if sys.platform == "win32" and isinstance(file, str):
            attributes[_ACL] = windows.acl_of(file)
        with suppress(OSError):
            for name in os.listxattr(file) if sys.platform == "linux" else ():
                if sys.platform == "linux" and name not in _NOT_CARRIED:
                    with suppress(OSError):
                        attributes[name] = os.getxattr(file, name)
        return cls(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, attributes)

    def give_to(self, file: BinaryIO) -> None:
        """Give these permissions to an open file, or raise if that changes who can use it."""
        if sys.platform == "win32":
            return windows.set_acl(file.name, self.attributes[_ACL])
        descriptor = file.fileno()
        # Each step may be forbidden, or unknown to the file system, so only the result is judged.
        with suppress(OSError):
            os.fchown(descriptor, -1, self.group)
        if sys.platform == "linux":
            with suppress(OSError):
                os.removexattr(descriptor, _ACL)  # one that was inherited from the folder
            for name, value in self.attributes.items():
                with suppress(OSError):
                    os.setxattr(descriptor, name, value)
        with suppress(OSError):
            os.fchmod(descriptor, self.mode)
        with suppress(OSError):
            os.fchown(descriptor, self.owner, -1)
        result = Access.of(descriptor)
        changed = self._beyond(result) | result._beyond(self)
        if others := {right[:2] for right in changed} - {("user", os.geteuid())}:
            who = " and ".join(
                kind if kind == "everyone" else f"{kind} {number}"
                for kind, number in sorted(others)
            )
            raise PermissionError(
                errno.EPERM,
                f"this user cannot give a new file its owner, group and permissions, so access "
                f"would change for {who}; choose another name, or delete that file first",
            )

    def has_readers_beyond(self, other: "Access") -> bool:
        if sys.platform == "win32":
            return windows.has_readers_beyond(self.attributes[_ACL], other.attributes[_ACL])
        return any(use == _READ for _, _, use in self._beyond(other))

    def _rights(self) -> set[Right]:
        entries = [("user", self.owner, self.mode >> 6), ("everyone", 0, self.mode)]
        group_bits = self.mode >> 3  # with an ACL, these are the most that an entry may grant
        if _ACL not in self.attributes:
            entries.append(("group", self.group, group_bits))
        for tag, bits, number in struct.iter_unpack("<HHI", self.attributes.get(_ACL, b"")[4:]):
            if tag in (_ACL_USER, _ACL_OWN_GROUP, _ACL_GROUP):
                kind = "user" if tag == _ACL_USER else "group"
                number = self.group if tag == _ACL_OWN_GROUP else number
                entries.append((kind, number, bits & group_bits))
        return {(k, n, use) for k, n, bits in entries for use in (_READ, _WRITE) if bits & use}

    def _beyond(self, other: "Access") -> set[Right]:
        """The rights that this gives and `other` does not."""
        theirs = other._rights()

        def is_given(kind: str, number: int, use: int) -> bool:
            groups = {n for k, n, u in theirs if (k, u) == ("group", use)}
            is_member = kind == "user" and (number == 0 or _may_belong(number, groups))
            return is_member or ("everyone", 0, use) in theirs

        return {right for right in self._rights() - theirs if not is_given(*right)}


def _may_belong(user: int, groups: set[int]) -> bool:
    """An account that this machine does not list, as in a container, may be in any group."""
    if sys.platform != "win32":
        with suppress(KeyError):
            account = pwd.getpwuid(user)
            return not groups.isdisjoint(os.getgrouplist(account.pw_name, account.pw_gid))
    return bool(groups)


def access_of(path: str) -> Access | None:
    """None if there is no such file."""
    return Access.of(path) if os.path.isfile(path) else None
