"""`Tokenizer` on texts that are encoded already. tests/layer/test_tokenizer.py tests the rest."""

import json

from mindlayers import layers as L
from tests.cases import layer_case

VOCABULARY = {"?": 0, "a": 1, "cat": 2, "[PAD]": 3}
DEFINITION = {
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": VOCABULARY, "unk_token": "?"},
}


def tokenizer():
    return L.Tokenizer(json.dumps(DEFINITION), padding_id=3, max_length=8)


CASES = [layer_case("Tokenizer", tokenizer, tokenizer()._encode(["a cat sat", "cat"]))]
