"""Each family of models, with tiny random weights, from raw input through to training."""

import pytest

import mindlayers as ml
from tests.interop.pretrained import tiny
from tests.interop.pretrained.comparing import Original, assert_fine_tunes, assert_same_answers


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives a model and its original. Each is converted once."""
    done = {}

    def convert(name):
        if name not in done:
            folder = tiny.saved(name, tmp_path_factory.mktemp("model"))
            done[name] = ml.interop.from_pretrained(folder).to_json(), Original(folder)
        return ml.from_json(done[name][0]), done[name][1]

    return convert


@pytest.mark.parametrize("name", tiny.MODELS)
def test_raw_input_gives_the_originals_outputs(converted, name):
    assert_same_answers(*converted(name))


@pytest.mark.parametrize("name", tiny.MODELS)
def test_it_fine_tunes_with_lora_and_without(converted, name):
    assert_fine_tunes(*converted(name), tiny.MODELS[name][3], rate=0.02, epochs=3)
