"""Replacing a file on Windows. The tests that need the system itself run only there."""

import ctypes
import os
import struct
import sys
import threading

import pytest

import mindlayers as ml
from mindlayers.serialization import atomic, windows
from tests.persistence.test_atomic import filled, value_in


def descriptor(*entries):
    """A security descriptor whose list has these (kind, rights, account) entries."""
    aces = [
        struct.pack("<BBHI", kind, 0, 8 + len(who), rights) + who for kind, rights, who in entries
    ]
    acl = struct.pack("<BBHHH", 2, 0, 8 + sum(map(len, aces)), len(aces), 0) + b"".join(aces)
    return struct.pack("<BBHIIII", 1, 0, 0x8004, 0, 0, 0, 20) + acl


def test_only_a_list_that_lets_nobody_else_read_is_no_wider():
    owner, guest = (0, 0x1F01FF, b"mine"), (0, 0x120089, b"everyone")
    writer, banned = (0, 2, b"everyone"), (1, 1, b"some")
    wider = [((owner, guest), (owner,)), ((owner, guest), (banned, owner, guest))]
    for first, second in wider:
        assert windows.has_readers_beyond(descriptor(*first), descriptor(*second))
        assert not windows.has_readers_beyond(descriptor(*second), descriptor(*first))
    assert not windows.has_readers_beyond(descriptor(owner, writer), descriptor(owner))


def test_a_folder_that_cannot_be_opened_is_still_locked_among_threads(tmp_path):
    folder = str(tmp_path / "absent")
    with atomic.folder_lock(folder, False), atomic.folder_lock(folder, True) as is_alone:
        assert not is_alone
    with atomic.folder_lock(folder, True) as is_alone:
        assert is_alone


if sys.platform == "win32":

    def make_private(path):
        """Let only the system and the administrators use the file."""
        made, library = ctypes.c_void_p(), ctypes.WinDLL("advapi32")
        parse = library.ConvertStringSecurityDescriptorToSecurityDescriptorW
        assert parse("D:P(A;;FA;;;SY)(A;;FA;;;BA)", 1, ctypes.byref(made), None)
        assert library.SetFileSecurityW(str(path), 4, made)

    def readers_of(path):
        return windows._accounts(windows.acl_of(str(path)), 0)

    def test_a_private_model_stays_private_and_its_new_weights_are_too(tmp_path):
        path = tmp_path / "model.json"
        filled(1).save(path, "sidecar")
        public = readers_of(path)
        make_private(path)
        private = readers_of(path)
        assert private != public
        filled(2).save(path, "sidecar")
        assert [readers_of(file) for file in tmp_path.iterdir()] == [private, private]

    def test_a_save_waits_for_a_reader_but_not_for_ever(tmp_path, monkeypatch):
        path = tmp_path / "model.json"
        filled(1).save(path)
        with open(path, "rb") as reader:
            with monkeypatch.context() as patch, pytest.raises(ml.FormatError, match="has it open"):
                patch.setattr(atomic, "SECONDS_FOR_READERS", 0.05)
                filled(2).save(path)
            assert (value_in(path), os.listdir(tmp_path)) == (1, ["model.json"])
            threading.Timer(0.3, reader.close).start()
            filled(3).save(path)
        assert value_in(path) == 3
