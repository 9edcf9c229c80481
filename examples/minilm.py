"""Convert MiniLM from ONNX to one JSON file, and compare sentences with it.

    python examples/minilm.py ["A sentence" "Another" ...]

It needs huggingface_hub, onnx and tokenizers. The model is Xenova/all-MiniLM-L6-v2, an export of
sentence-transformers/all-MiniLM-L6-v2, under the Apache 2.0 licence. Once minilm.json is written,
running it needs no onnx.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import mindlayers as ml

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = ["A cat sits on the mat.", "A kitten rests on a rug.", "Interest rates rose again."]


def embed(model: ml.Layer, sentences: list[str]) -> np.ndarray:
    """A vector of length 1 for each sentence: the mean over its tokens, leaving out padding."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    encoded = [tokenizer.encode(sentence) for sentence in sentences]
    ids = np.zeros((len(encoded), max(sum(one.attention_mask) for one in encoded)), np.int64)
    mask = np.zeros_like(ids)
    for row, one in enumerate(encoded):
        length = sum(one.attention_mask)
        ids[row, :length], mask[row, :length] = one.ids[:length], 1
    tokens = model.predict(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main(sentences: list[str]) -> None:
    ml.interop.from_onnx(hf_hub_download(REPOSITORY, "onnx/model.onnx")).save("minilm.json")
    first, *others = embed(ml.load("minilm.json"), sentences)
    print(f"Cosine similarity to {sentences[0]!r}:")
    for sentence, vector in zip(sentences[1:], others):
        print(f"{first @ vector:6.3f}  {sentence!r}")


if __name__ == "__main__":
    main(sys.argv[1:] or SENTENCES)
