"""Checks published models against transformers: `python -m tests.interop.pretrained.published`.

Give parts of names to check only some. All of them download 3.5 GB, and need 8 GB of memory.
"""

import sys
import tempfile
import time
from pathlib import Path

import mindlayers as ml
from tests.interop.pretrained.comparing import (
    Original,
    assert_fine_tunes,
    assert_same_answers,
    clip,
)

# Each with the parts to adapt with LoRA.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "*.value",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "*.v_lin",
    "dslim/bert-base-NER": "*.value",
    "sentence-transformers/all-mpnet-base-v2": "*.v",
    "microsoft/resnet-50": "*.classifier.1",
    "google/vit-base-patch16-224": "*.v_proj",
    "facebook/dinov2-small": "*.v_proj",
    "distilbert/distilgpt2": "*.c_attn",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "*.v_proj",
    "google-t5/t5-small": "*.v",
    "openai/whisper-tiny": "*.v_proj",
    "facebook/wav2vec2-base-960h": "*.v_proj",
}


def check(name, folder):
    start = time.process_time()
    model = ml.interop.from_pretrained(name)
    seconds = time.process_time() - start
    model.save(folder / "model.json", durable=False, overwrite=True)
    original = Original(name, "AutoModel" if name.startswith("sentence") else None)
    error = assert_same_answers(model, original, folder / "model.json")
    print(f"{name}: converted in {seconds:.0f} CPU seconds, error {error:.0e}", flush=True)
    if "wav2vec2" in name:  # as is usual; and SpecAugment hides most of a clip that is very short
        model["wav2vec2.feature_extractor"].freeze()
        original.samples = [clip(16000), clip(14000)]
    assert_fine_tunes(model, original, MODELS[name], rate=1e-4, epochs=1)
    print(f"{name}: fine-tuned, with LoRA and without", flush=True)


if __name__ == "__main__":
    for name in MODELS:
        if any(part in name for part in sys.argv[1:] or [""]):
            with tempfile.TemporaryDirectory() as folder:
                check(name, Path(folder))
