"""How `mindlayers predict` finds and reads pictures."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mindlayers as ml
from mindlayers import layers as L
from tests.cli.predicting import answer, in_a_new_folder, predict, saved  # noqa: F401
from tests.systems import needs_links

DEEP = np.uint16([[0, 100, 1000], [4095, 30000, 65535]])


def pixels_of(name, *options):
    saved(L.Identity())
    found = answer(name, *options)
    return found if isinstance(found, str) else np.array(found[0])


def folder_of(*names):
    saved(ml.Sequential([L.Conv2d(1, 1, 1, weight=[[[[255.0]]]], bias=[0.0]), L.GlobalAvgPool()]))
    for level, name in enumerate(names):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), level).save(Path("photos", name), "PNG")


def test_rotation_grey_and_alpha_are_honoured():
    pixels = np.uint8([[0, 51, 102], [153, 204, 255]])
    turned, exif = Image.fromarray(np.rot90(pixels)), Image.Exif()
    exif[0x0112] = 6
    turned.save("turned.png", exif=exif)
    Image.fromarray(np.dstack([np.zeros_like(pixels), 255 - pixels])).save("alpha.png")
    for name in "turned.png", "alpha.png":
        np.testing.assert_allclose(pixels_of(name), [pixels / 255] * 3, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("a.png", {}, DEEP / 65535),
        ("a.tif", {}, DEEP / 65535),
        ("a.pgm", {}, DEEP / 65535),
        ("a.tif", {"tiffinfo": {262: 0}}, 1 - DEEP / 65535),  # the tag says that 0 is white
        ("a.png", {"transparency": 100}, np.where(DEEP == 100, 1, DEEP / 65535)),
    ],
)
def test_sixteen_bit_grey_keeps_every_level(name, options, expected):
    Image.fromarray(DEEP.astype(np.int32) if name == "a.pgm" else DEEP).save(name, **options)
    np.testing.assert_allclose(pixels_of(name), [expected] * 3, atol=1e-6)


def test_sixteen_bit_grey_keeps_its_level_when_resized():
    Image.fromarray(np.full((8, 8), 100, np.uint16)).save("a.png")
    np.testing.assert_allclose(pixels_of("a.png", "--shape", "1,2,2"), 100 / 65535, rtol=1e-5)


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.jpg"), ("CMYK", "a.tif"), ("LAB", "a.tif")])
def test_other_colour_spaces_give_the_same_colour(mode, name):
    Image.new("RGB", (8, 8), (204, 102, 51)).convert(mode).save(name)
    np.testing.assert_allclose(pixels_of(name)[:, 0, 0], [0.8, 0.4, 0.2], atol=0.02)
    np.testing.assert_allclose(pixels_of(name, "--shape", "1,1,1"), 0.497, atol=0.02)


def test_inks_take_their_colours_from_the_pictures_profile():
    # An ICC profile in which the paper is white and every ink, cyan included, is black.
    ramp, white = bytes(range(256)), struct.pack(">3i", 63190, 65536, 54061)
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + (np.eye(3) * 65536).astype(">i4").tobytes()
    table += ramp * 4 + bytes([255, 128, 128] + [0, 128, 128] * 15) + ramp * 3
    header = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab " + bytes(12)
    header = ((header + b"acsp").ljust(68, b"\0") + white).ljust(128, b"\0")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    Image.frombytes("CMYK", (2, 1), bytes([0, 0, 0, 0, 255, 0, 0, 0])).save(
        "a.tif", icc_profile=profile
    )
    np.testing.assert_allclose(pixels_of("a.tif"), [[[1, 0]]] * 3, atol=0.03)


def test_inks_with_a_broken_profile_are_refused():
    Image.new("CMYK", (8, 8)).save("a.jpg", icc_profile=b"no profile")
    assert "a.jpg: its CMYK profile" in pixels_of("a.jpg")


@pytest.mark.parametrize("mode", ["F", "I"])
def test_pixels_without_a_fixed_range_are_refused(mode):
    Image.new(mode, (4, 4), 200).save("a.tif")
    assert "a.tif: floating-point, signed and 32-bit" in pixels_of("a.tif")


@pytest.mark.parametrize("name", ["a.gif", "a.tif", "a.png", "a.webp"])
def test_further_frames_are_not_dropped(name):
    first, second = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    first.save(name, save_all=True, append_images=[second])
    assert f"{name}: expected one picture, found 2 frames" in pixels_of(name)


def test_a_cameras_preview_is_no_further_frame():
    first, second = (Image.new("RGB", (4, 4), colour) for colour in ("white", "black"))
    first.save("a.jpg", "MPO", save_all=True, append_images=[second])
    assert pixels_of("a.jpg").min() == 1


def test_a_folder_names_the_picture_of_each_row_and_each_file_left_out(capsys):
    folder_of("a.PNG", "more/b", "z\x9b.png", ".hidden.png", ".cache/a.png")
    Path("photos/notes.txt").write_text("no picture")
    names = [os.path.join("photos", *parts) for parts in (["a.PNG"], ["more", "b"], ["z\\x9b.png"])]
    listed = "".join(f"{row} {name}\n" for row, name in enumerate(names, 1))
    assert predict("photos", "-o", "y.npy") == 0
    np.testing.assert_allclose(np.load("y.npy"), [[0], [1], [2]], atol=1e-5)
    printed = capsys.readouterr()
    assert printed.out == listed
    assert all(name in printed.err for name in (".hidden.png", ".cache", "notes.txt"))
    assert predict("photos") == 0
    printed = capsys.readouterr()
    assert len(printed.out.splitlines()) == 3 and printed.err.endswith(listed)


@pytest.mark.parametrize(
    ("name", "data"),
    [("b.heic", b"?"), ("b", b"\0\0\0\x18ftypheic"), ("b.CR2", b"?"), ("b.gif", b"")],
)
def test_a_picture_that_cannot_be_read_stops_the_folder(name, data):
    folder_of("a.png")
    Path("photos", name).write_bytes(data)
    assert f"{name}: expected a picture that Pillow reads" in answer("photos")


@needs_links
def test_links_are_followed_but_not_in_circles():
    folder_of("a.png", "../elsewhere/b.png")
    os.symlink("../elsewhere", "photos/link")
    os.symlink("../photos", "elsewhere/back")
    np.testing.assert_allclose(answer("photos"), [[0], [1]], atol=1e-5)
    os.symlink("gone.png", "photos/c.png")
    assert "c.png: cannot be read" in answer("photos")


def test_a_wrapped_model_keeps_its_preprocessing_and_shape_overrides_it():
    inner = L.Identity()
    inner.metadata["preprocessing"] = {"size": [4, 4], "mean": [0.25]}
    saved(ml.Sequential([inner, L.ReLU()]))
    Image.new("RGB", (9, 7), "white").save("a.png")
    assert answer("a.png") == np.full((1, 3, 4, 4), 0.75).tolist()
    assert answer("a.png", "--shape", "1,2,3") == np.full((1, 1, 2, 3), 0.75).tolist()
