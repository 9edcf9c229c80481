"""A save does not change who can read a model."""

import os
import stat
import struct
import sys
from pathlib import Path

import pytest

import mindlayers as ml
from tests.persistence.test_atomic import filled, value_in

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's ACLs")
as_root = pytest.mark.skipif(sys.platform != "linux" or os.geteuid(), reason="needs root to chown")
ACL = "system.posix_acl_access"


@pytest.fixture(autouse=True)
def _saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    filled(1).save("m.json", "sidecar")


def sidecar():
    (path,) = Path().glob("*.safetensors")
    return path


def access(path):
    status = os.stat(path)
    return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)


def give(path, owner, group, mode):
    os.chown(path, owner, group)
    os.chmod(path, mode)


def let_read(path, user, attribute=ACL):
    """As `setfacl -m u:USER:r` does to a private file."""
    entries = (1, 6, -1), (2, 4, user), (4, 0, -1), (0x10, 4, -1), (0x20, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, attribute, acl)
    except OSError:
        pytest.skip("the file system has no ACLs")
    return acl


@as_root
@pytest.mark.parametrize("value", [1, 2], ids=["same weights", "new weights"])
@pytest.mark.parametrize(
    ("model", "weights", "expected"),
    [
        ((61, 71, 0o640), (61, 71, 0o640), (61, 71, 0o640)),
        ((61, 71, 0o644), (62, 72, 0o640), (62, 72, 0o640)),
        ((61, 71, 0o640), (0, 0, 0o644), (61, 71, 0o640)),
        ((61, 71, 0o640), (61, 72, 0o640), (61, 71, 0o640)),
    ],
)
def test_each_file_keeps_its_own_unless_the_weights_would_be_more_open(
    model, weights, expected, value
):
    give("m.json", *model)
    give(sidecar(), *weights)
    filled(value).save("m.json", "sidecar")
    assert (access("m.json"), access(sidecar())) == (model, expected)


def test_a_private_sidecar_stays_private():
    sidecar().chmod(0o600)
    filled(2).save("m.json", "sidecar")
    assert access(sidecar())[2] == 0o600


def test_an_acl_is_kept_and_given_to_the_sidecar():
    acl = let_read("m.json", 61)
    filled(2).save("m.json", "sidecar")
    assert os.getxattr("m.json", ACL) == os.getxattr(sidecar(), ACL) == acl


def test_a_folders_default_acl_does_not_open_a_replaced_file():
    os.chmod("m.json", 0o640)
    let_read(".", 61, "system.posix_acl_default")
    filled(2).save("m.json", "sidecar")
    assert ACL not in os.listxattr("m.json") + os.listxattr(sidecar())


@as_root
@pytest.mark.parametrize(("mode", "is_refused"), [(0o640, True), (0o664, True), (0o644, False)])
def test_a_group_that_cannot_be_kept_is_refused_if_it_matters(monkeypatch, mode, is_refused):
    def forbidden(*_):
        raise PermissionError

    give("m.json", 0, 71, mode)
    monkeypatch.setattr(os, "fchown", forbidden)
    if is_refused:
        with pytest.raises(ml.FormatError, match=r"access would change for .*group 71"):
            filled(2).save("m.json", "sidecar")
    else:
        filled(2).save("m.json", "sidecar")
    assert (value_in("m.json"), len(os.listdir())) == (1 if is_refused else 2, 2)
