"""Build DistilGPT2 from layers, save it as one JSON file, and continue a text with it.

    python examples/distilgpt2.py ["The start of a text"]

It needs huggingface_hub, safetensors and tokenizers. The weights are distilbert/distilgpt2, by
Hugging Face, under the Apache 2.0 licence. The output layer is tied to the embedding, so the file
holds that table once.
"""

import sys

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops

REPOSITORY = "distilbert/distilgpt2"
WIDTH, HEADS, DEPTH = 768, 12, 6


def pretrained() -> ml.Graph:
    tensors = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))

    def weights(name: str) -> dict[str, np.ndarray]:
        # GPT-2 stores its matrices as (inputs, outputs).
        return {key: tensors.pop(f"transformer.{name}.{key}").T for key in ("weight", "bias")}

    def linear(name: str) -> ml.Layer:
        given = weights(name)
        return L.Linear(*given["weight"].shape[::-1], **given)

    def embedding(name: str) -> ml.Layer:
        table = tensors.pop(f"transformer.{name}.weight")
        return L.Embedding(*table.shape, weight=table)

    def block(name: str) -> ml.Layer:
        packed = weights(f"{name}.attn.c_attn")
        attention = L.MultiheadAttention(
            WIDTH,
            HEADS,
            dropout=0.1,
            in_proj_weight=packed["weight"],
            in_proj_bias=packed["bias"],
            out_proj=linear(f"{name}.attn.c_proj"),
        )
        return L.TransformerEncoderLayer(
            WIDTH,
            HEADS,
            4 * WIDTH,
            activation=L.GELU("tanh"),
            norm_first=True,
            self_attn=attention,
            linear1=linear(f"{name}.mlp.c_fc"),
            linear2=linear(f"{name}.mlp.c_proj"),
            norm1=L.LayerNorm(WIDTH, **weights(f"{name}.ln_1")),
            norm2=L.LayerNorm(WIDTH, **weights(f"{name}.ln_2")),
        )

    tokens, positions = embedding("wte"), embedding("wpe")
    blocks = {f"h.{number}": block(f"h.{number}") for number in range(DEPTH)}
    norm = L.LayerNorm(WIDTH, **weights("ln_f"))
    head = L.Linear(WIDTH, tokens.num_embeddings, use_bias=False, weight=tokens.weight)

    ids = ml.Input(("batch", "length"), "int64", name="ids")
    x = tokens(ids) + positions(ops.arange(ids.shape[1]))
    for layer in blocks.values():
        x = layer(x, is_causal=True)
    names = {"wte": tokens, "wpe": positions, **blocks, "ln_f": norm, "lm_head": head}
    model = ml.Graph(ids, head(norm(x)), names=names)
    model.metadata = {"source": f"https://huggingface.co/{REPOSITORY}", "license": "Apache-2.0"}
    return model


def greedy(model: ml.Layer, prompt: list[int], count: int) -> list[int]:
    """The likeliest next token, `count` times over."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(model.predict([ids])[0, -1].argmax()))
    return ids[len(prompt) :]


def main(text: str = "The best way to learn a language is") -> None:
    pretrained().save("distilgpt2.json")
    model = ml.load("distilgpt2.json")
    print("saved distilgpt2.json; still tied:", model["lm_head.weight"] is model["wte.weight"])
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    print(text + tokenizer.decode(greedy(model, tokenizer.encode(text).ids, 20)))


if __name__ == "__main__":
    main(*sys.argv[1:2])
