"""Seeded random graphs, and random changes to documents."""

import contextlib
import copy
import io
import json
import random

import numpy as np
import pytest
from marshmallow import ValidationError

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._cli.main import main
from mindlayers._module.registry import all_layer_types
from mindlayers._persistence.settings import settings_type
from tests.persistence import ENCODINGS, X, assert_same, small_model
from tests.persistence.test_portable import graph


def random_graph(rng, pool, depth=0):
    """`pool` collects layers, so that any of them may be used again at any level."""

    def layer():
        choice = rng.randrange(6 if depth < 2 else 4)
        if choice == 0 and pool:
            return rng.choice(pool)
        linears = [known for known in pool if isinstance(known, L.Linear)]
        if choice == 1 and linears:
            made = L.Linear(4, 4, weight=rng.choice(linears).weight)
        elif choice <= 2:
            precision = rng.choice([None, "float64", "float16", "bfloat16"])
            made = L.Linear(4, 4, rng.random() < 0.5, precision=precision)
            made.weight.trainable = rng.random() < 0.8
        elif choice == 3:
            made = rng.choice([L.Tanh(), L.Dropout(rng.random()), L.BatchNorm1d(4)])
        elif choice == 4:
            made = ml.Sequential({key: random_graph(rng, pool, depth + 1) for key in "ba"})
        else:
            made = random_graph(rng, pool, depth + 1)
        pool.append(made)
        return made

    values = [ml.Input((rng.choice(["batch", None, 3]), 4))]
    for _ in range(rng.randint(1, 4)):
        x, other = values[-1], rng.choice(values)
        steps = (
            lambda x: layer()(x),
            lambda x: layer()(x),
            lambda x, other=other: x + other * rng.choice([1, 1.0, -0.0, rng.random()]),
            lambda x: x[..., ::-1] - np.float32([1, 2, 3, 4]),
            lambda x: ops.reshape(x, (x.shape[0], -1)),
        )
        values.append(rng.choice(steps)(x))
    return ml.Graph(values[0], values[-1])


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_round_trip(tmp_path, seed):
    rng = random.Random(seed)
    model, path = random_graph(rng, []), tmp_path / rng.choice(["m.json", "m.json.gz"])
    model.save(path, rng.choice(ENCODINGS), durable=False)
    loaded = ml.load(path)
    assert_same(model, loaded)
    assert loaded.to_json() == model.to_json()
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))


ODD_VALUES = [
    *(
        None,
        True,
        False,
        -1,
        0,
        1,
        3,
        2**63,
        1.5,
        1e308,
        "",
        "same",
        "float16",
        "linear",
        "(model)",
    ),
    *([], [[]], [1, 2], [None], {}, {"a": 1}, {"$order": 1}, {"$tuple": 1}, {"$tuple": [1, 2]}),
    *({"$value": 0}, {"$value": 99}, {"$layer": "linear"}, {"$layer": []}, {"$program": {}}),
    *({"$parameter": "linear.bias"}, {"$array": "linear.bias"}, {"$constant": "constant"}),
    *({"$size": "other"}, {"$size": ["//", "batch", 0]}, {"$size": []}, {"$float": "nan"}),
    *({"$int": "0x" + "f" * 5000}, {"$dict": [[[], 1]]}, {"$dict": [[1, 1]]}, {"$slice": [1]}),
]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutated(document, rng):
    document = copy.deepcopy(document)
    everywhere = list(places(document))
    parent, key = rng.choice(everywhere)
    donor, donor_key = rng.choice(everywhere)
    choice = rng.randrange(5)
    if choice == 0:
        del parent[key]
    elif choice == 1 and isinstance(parent, list):
        parent.insert(key, parent[key])
    else:
        parent[key] = copy.deepcopy(donor[donor_key] if choice == 2 else rng.choice(ODD_VALUES))
    return document


def sample(kind):
    file = io.BytesIO()
    if kind == "portable":
        graph().save(file, portable=True)
    elif kind == "quantized":
        small_model().save(file, quantize="int8", examples=(X,))
    else:
        small_model().save(file, "numbers")
    # Under another name the custom layers are unknown, so their traces are used.
    return json.loads(file.getvalue().replace(b'"portable.', b'"absent.'))


@pytest.mark.parametrize("weights", ["base64", "numbers"])
def test_a_changed_document_is_the_same_model_or_an_error(weights):
    rng, model = random.Random(0), small_model()
    document = json.loads(model.to_json(weights=weights))
    for _ in range(400):
        try:
            loaded = ml.from_json(json.dumps(mutated(document, rng)))
        except ml.FormatError:
            continue
        assert_same(model, loaded)


@pytest.mark.parametrize("kind", ["numbers", "quantized", "portable"])
def test_without_checksums_no_other_exception_escapes(kind, rounds=400):
    rng, document = random.Random(1), sample(kind)
    accepted = 0
    for _ in range(rounds):
        with contextlib.suppress(ml.MindLayersError):
            loaded = ml.from_json(json.dumps(mutated(document, rng)), verify=False)
            accepted += 1
            loaded.to_json()
            loaded.predict(X)
    assert 0 < accepted < rounds / 2


@pytest.mark.parametrize("kind", ["numbers", "quantized"])
def test_no_command_ends_in_a_traceback(tmp_path, kind, rounds=40):
    rng, document = random.Random(2), sample(kind)
    del document["checksum"], document["weight_checksums"]
    sound, odd, out = (str(tmp_path / name) for name in ("sound.json", "odd.json", "out.json"))
    (tmp_path / "sound.json").write_text(json.dumps(document))
    statuses = set()
    for _ in range(rounds):
        (tmp_path / "odd.json").write_text(json.dumps(mutated(document, rng)))
        for words in (
            ["inspect", odd, "--nan"],
            ["diff", sound, odd],
            ["verify", odd],
            ["convert", odd, out, "--quantize", "float16"],
            ["seal", odd],
        ):
            statuses.add(main(words))
    assert statuses == {0, 1, 2}


@pytest.mark.parametrize("name", ["Linear", "Conv2d", "Dropout", "ImgPadding"])
def test_marshmallow_and_the_quick_check_agree(name):
    record_type, rng = settings_type(all_layer_types()[name]), random.Random(0)
    verdicts = set()
    for _ in range(300):
        record = {key: 1 for key in sorted(record_type.required) if rng.random() < 0.95}
        record[rng.choice([*record_type.fields, "unknown"])] = rng.choice(ODD_VALUES[:20])
        try:
            loaded = record_type.schema.load(record)
        except ValidationError:
            loaded = None
        assert record_type.accept(record) == loaded
        verdicts.add(loaded is None)
    assert verdicts == {True, False}
