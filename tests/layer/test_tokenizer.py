import copy
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tokenizers

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.hub import download

LINES = [line.strip() for line in topics["specialnames"].splitlines() if len(line) > 40][:200]
TEXTS = ["Called when the instance is created.", "", "Naïve café, 東京 and 🙂!", "self"]
BROKEN_MERGE = {  # the library would cut "é" in two
    "type": "BPE",
    "continuing_subword_prefix": "x",
    "vocab": {"a": 0, "é": 1, "aé": 2},
    "merges": [["a", "é"]],
}
WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "a", "cat", "sat", "##s"]


@pytest.fixture(scope="module")
def tokenizer():
    return L.Tokenizer.fit(LINES, vocab_size=300)


@pytest.fixture
def word_pieces(tmp_path):
    """A file like BERT's, which pads to a fixed length and cuts at 6 tokens."""
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece({w: i for i, w in enumerate(WORDS)}))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 1), ("[SEP]", 2)]
    )
    made.enable_padding(pad_id=3, length=16)
    made.enable_truncation(6)
    made.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


def lists(outputs):
    return {name: np.asarray(array).tolist() for name, array in outputs.items()}


def test_it_gives_the_librarys_ids_padded_within_the_batch(tokenizer):
    own = tokenizers.Tokenizer.from_str(tokenizer.definition)
    own.enable_padding()
    expected = own.encode_batch(TEXTS)
    for found in tokenizer.predict(TEXTS), {k: v.numpy() for k, v in tokenizer(TEXTS).items()}:
        assert lists(found) == {
            "input_ids": [one.ids for one in expected],
            "attention_mask": [one.attention_mask for one in expected],
        }
        assert {array.dtype.name for array in found.values()} == {"int64"}
    assert (tokenizer.vocab_size, tokenizer.padding_id) == (300, 0)


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        iter,
        np.array,
        lambda texts: np.array(texts, object),
        lambda texts: np.array(texts, np.dtypes.StringDType()),
        lambda texts: pd.Series(texts, index=[7, 3, 1, 0]),
        lambda texts: pd.Series(texts, dtype="category"),
        pl.Series,
        lambda texts: pa.chunked_array([texts[:1], texts[1:]]),
    ],
)
def test_any_column_of_texts_is_taken(tokenizer, form):
    assert lists(tokenizer.predict(form(TEXTS))) == lists(tokenizer.predict(TEXTS))


def test_one_text_is_a_batch_of_one_and_a_file_name_is_a_text(tokenizer):
    assert lists(tokenizer.predict("cat.jpg")) == lists(tokenizer.predict(["cat.jpg"]))
    assert tokenizer.predict([])["input_ids"].shape == (0, 1)


@pytest.mark.parametrize("form", [list, pd.Series, pl.Series, pa.array])
def test_a_missing_text_is_refused_by_row(tokenizer, form):
    for use in tokenizer.predict, L.Tokenizer.fit:
        with pytest.raises(ml.InputError, match="row 2: expected a text"):
            use(form(["a", "b", None]))


@pytest.mark.parametrize(
    "bad", [[b"a"], ["\udc80"], [1.5], np.ones((2, 3)), pd.DataFrame({"text": ["a"]}), {"a", "b"}]
)
def test_other_things_are_refused(tokenizer, bad):
    with pytest.raises(ml.InputError):
        tokenizer.predict(bad)


@pytest.mark.parametrize("size", [5, 30, 200, 10**12])
def test_fitting_is_repeatable_and_keeps_to_the_size(size):
    texts = [*LINES[:50], "".join(map(chr, range(0x4E00, 0x4E40)))]  # many tied characters
    first, *others = (L.Tokenizer.fit(texts, vocab_size=size) for _ in range(4))
    assert all(first.equals(other) for other in others)
    assert first.predict(texts)["input_ids"].max() < first.vocab_size <= size


def test_a_file_gives_its_padding_id_and_its_limit(word_pieces):
    read = L.Tokenizer.from_file(word_pieces)
    assert (read.vocab_size, read.padding_id, read.max_length) == (8, 3, 6)
    assert lists(read.predict(["cats sat", "dog"])) == {
        "input_ids": [[1, 5, 7, 6, 2], [1, 0, 2, 3, 3]],
        "attention_mask": [[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]],
    }


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("words", [5, 6, 5000])
def test_a_long_text_is_never_cut_unasked_and_unsaid(word_pieces, words):
    long, cut = "a " * words, [[1, 4, 4, 4, 4, 2]]
    read = L.Tokenizer.from_file(word_pieces)
    assert read.predict("a a a a")["input_ids"].tolist() == cut
    with pytest.warns(ml.MindLayersWarning, match="more than 6 tokens"):
        assert read.predict(long)["input_ids"].tolist() == cut
    assert read.replace(too_long="cut").predict(long)["input_ids"].tolist() == cut
    assert read.replace(max_length=None).predict(long)["input_ids"].shape == (1, words + 2)
    with pytest.raises(ml.InputError, match="row 1: expected at most 6 tokens"):
        L.Tokenizer.from_file(word_pieces, too_long="refuse").predict(["a", long])
    with pytest.raises(ml.SettingError, match="max_length"):
        L.Tokenizer.from_file(word_pieces, max_length=2)


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.pop("model"),
        lambda file: file["model"].update(vocab={}),
        lambda file: file.update(model=BROKEN_MERGE),
        lambda file: file["padding"].update(pad_id=99),
        lambda file: file["post_processor"].update(special_tokens={}),
        lambda file: file.update(normalizer={"type": "Precompiled", "precompiled_charsmap": ""}),
    ],
)
def test_a_damaged_tokenizer_is_a_named_error(word_pieces, damage):
    content = json.loads(word_pieces.read_text())
    damage(content)
    word_pieces.write_text(json.dumps(content))
    with pytest.raises(ml.FormatError, match=r"tokenizer\.json: "):
        L.Tokenizer.from_file(word_pieces)


def test_damage_in_a_model_file_or_met_later_is_a_named_error(word_pieces):
    read = L.Tokenizer.from_file(word_pieces)
    with pytest.raises(ml.FormatError, match="tokenizer is damaged"):
        L.Tokenizer.from_json(read.to_json().replace("WordPiece", "Other"), verify=False)
    with pytest.raises(ml.FormatError, match="tokenizer is damaged"):
        L.Tokenizer(read.definition.replace('"[UNK]": 0', '"other": 0')).predict("dog")


def test_it_is_saved_and_copied_with_the_model(word_pieces, tmp_path):
    model = ml.Sequential([L.Tokenizer.from_file(word_pieces)])
    word_pieces.unlink()
    model.save(tmp_path / "model.json", examples=["a cat", "cats"])
    loaded = ml.load(tmp_path / "model.json")
    for twin in loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert twin.equals(model)
        assert lists(twin.predict(["a cat", "a"])) == lists(model.predict(["a cat", "a"]))
    assert len(repr(model)) < 200


def test_without_the_library_a_model_opens_and_says_what_to_install(tokenizer, tmp_path):
    tokenizer.save(tmp_path / "model.json")
    code = (
        "import sys; sys.modules['tokenizers'] = None; import mindlayers as ml;"
        "model = ml.load('model.json'); print(model); model.predict('a')"
    )
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.stdout.startswith("Tokenizer(") and "the 'text' extra" in done.stderr


def test_a_library_that_is_too_new_is_named_and_the_file_is_not_blamed(word_pieces, monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "1.0.1")
    with pytest.raises(ImportError, match=r'found 1\.0\.1: run pip install "tokenizers<1"'):
        L.Tokenizer.from_file(word_pieces)


def test_it_feeds_a_graph_that_also_takes_token_types(word_pieces):
    names = "input_ids", "token_type_ids", "attention_mask"
    ids, types, mask = (ml.Input(("batch", "length"), "int64", name) for name in names)
    network = ml.Graph((ids, types, mask), ops.sum((ids + 100 * types) * mask, 1))
    read = L.Tokenizer.from_file(word_pieces)
    text = read.input()
    for model in ml.Sequential([read, network]), ml.Graph(text, network(read(text))):
        assert ml.Layer.from_json(model.to_json()).predict(["a cat", "a"]).tolist() == [12, 7]


def test_minilms_own_file_gives_the_librarys_ids():
    path = download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    read, own = L.Tokenizer.from_file(path), tokenizers.Tokenizer.from_file(path)
    found = read.predict(TEXTS)["input_ids"]
    assert found.tolist() == [one.ids[: found.shape[1]] for one in own.encode_batch(TEXTS)]
    assert (read.vocab_size, read.padding_id, read.max_length) == (30522, 0, 128)


@pytest.mark.parametrize("summary", ["LastStep", "MaskedMean", "MaskedMax"])
def test_a_text_model_trains_and_answers_for_each_text_alone(summary):
    texts = [f"{'so ' * (i % 5)}{word}" for i in range(10) for word in ("good", "bad")]
    labels = ["yes", "no"] * 10
    read = L.Tokenizer.fit(texts, vocab_size=30)
    reader = [read, L.Embedding(read.vocab_size, 8), L.LSTM(8, 8, bidirectional=True)]
    model = ml.Sequential([*reader, getattr(L, summary)(), L.Linear(16, 2)])
    trainer = ml.training.Trainer(model, L.CrossEntropyLoss(), ml.training.Adam(lr=0.05))
    trainer.fit(pd.Series(texts), labels, epochs=8, batch_size=8, progress=False)
    loaded = ml.Layer.from_json(model.to_json())
    assert loaded.classify(texts).tolist() == labels
    mixed = ["", "bad", "so so so so so good"]
    alone = np.concatenate([loaded.predict(text) for text in mixed])
    np.testing.assert_allclose(loaded.predict(mixed), alone, atol=1e-5)
