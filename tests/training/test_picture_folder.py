import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from tests.systems import symlink

COLOURS = {"10": (0, 0, 150), "9": (0, 150, 0), "red": (150, 0, 0)}
QUIET = {"batch_size": 4, "progress": False}


@pytest.fixture(autouse=True)
def _photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        Path("photos", name, "more").mkdir(parents=True)
        for i, file in enumerate(["a.png", "b.JPG", "c.bmp", "no suffix", "more/a.png"]):
            pixels = np.uint8(random.integers(0, 100, (8 + i, 9, 3)) + colour)
            Image.fromarray(pixels).save(f"photos/{name}/{file}", None if "." in file else "PNG")


def trainer(*augment):
    ml.seed(0)
    model = ml.Sequential([*augment, L.GlobalAvgPool(), L.Linear(3, 3)])
    model.metadata["preprocessing"] = {"size": [6, 6], "mean": [0.4], "std": [0.2]}
    return T.Trainer(model, L.CrossEntropyLoss(), T.SGD(lr=0.3), metrics=["accuracy"])


def test_every_picture_has_the_name_of_its_folder():
    folder = T.ImageFolder("photos")
    assert folder.classes == ["10", "9", "red"] and len(folder) == 15
    assert all(Path(path).parts[1] == label for path, label in folder)
    assert T.ImageFolder(Path("photos"), ["red"]).labels == ["red"] * 5


def test_files_that_are_left_out_are_named():
    names = ["photos/notes.txt", "photos/9/Thumbs.db", "photos/red/.hidden.png"]
    for name in names:
        Path(name).write_text("no picture")
    with pytest.warns(ml.MindLayersWarning, match=r"notes\.txt, \S+hidden\.png$"):
        folder = T.ImageFolder("photos")
    assert len(folder) == 15 and [*map(Path, folder.left_out)] == [*map(Path, names)]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: shutil.copy("photos/red/a.png", "photos"), "inside the folder of its class"),
        (lambda: os.mkdir("photos/empty"), "empty: expected a folder of pictures"),
        (lambda: symlink("../red", "photos/9/link"), "one class for each picture"),
        (lambda: symlink("gone", "photos/blue"), "broken link"),
        (lambda: shutil.rmtree("photos"), "photos: cannot be read"),
    ],
)
def test_a_doubtful_folder_is_refused(spoil, message):
    spoil()
    with pytest.raises(ml.FormatError, match=message):
        T.ImageFolder("photos")


def test_training_on_a_folder_equals_training_on_its_arrays():
    folder, on_files, on_arrays = T.ImageFolder("photos"), trainer(), trainer()
    prepare = L.Identity()
    prepare.metadata = on_files.model.metadata
    on_arrays.fit(prepare.predict(folder.inputs), np.repeat([0, 1, 2], 5), epochs=3, **QUIET)
    on_files.fit(folder, epochs=3, **QUIET)
    assert on_files.model.equals(on_arrays.model)
    assert on_files.model.metadata["classes"] == folder.classes
    assert on_files.model.classify(folder).tolist() == folder.labels


def test_another_folder_is_matched_to_the_classes_by_name():
    fitted = trainer()
    fitted.fit(
        T.ImageFolder("photos"), epochs=3, validation=T.ImageFolder("photos", ["red"]), **QUIET
    )
    assert fitted.history[-1]["val_accuracy"] == 1
    assert fitted.evaluate(T.ImageFolder("photos", ["9", "red"]))["accuracy"] == 1
    os.rename("photos/9", "photos/green")
    with pytest.raises(ml.InputError, match="green"):
        fitted.evaluate(T.ImageFolder("photos"))


def test_a_run_with_a_validation_fraction_resumes_exactly():
    def run(steps, **options):
        fitted = trainer(L.RandomCrop(6, 1), L.ColorJitter(0.3, mean=[0.4], std=[0.2]))
        fitted.fit(T.ImageFolder("photos"), max_steps=steps, validation=0.2, **QUIET, **options)
        return fitted

    run(4, checkpoint="run.json")
    resumed, whole = run(9, checkpoint="run.json", resume=True), run(9)
    assert resumed.model.equals(whole.model) and resumed.history == whole.history


def test_a_damaged_picture_stops_the_run_by_name():
    Path("photos/9/c.bmp").write_bytes(b"")
    with pytest.raises(ml.FormatError, match=r"c\.bmp"):
        trainer().fit(T.ImageFolder("photos"), **QUIET)


def test_colour_jitter_has_to_know_that_pictures_are_normalised():
    with pytest.raises(ml.SettingError, match=r"mean=\(0.4,\), std=\(0.2,\)"):
        trainer(L.ColorJitter(0.3)).fit(T.ImageFolder("photos"), **QUIET)
