"""Holds a converted model against transformers, from raw input to outputs, and fine-tunes it."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from skimage import data
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import mindlayers as ml
from mindlayers import layers as L

ROOT = Path(__file__).parents[3]
TEXTS = ["the cat sat on the mat in Paris , and Anna saw it", "a dog", "it was a very good film"]

_WITHOUT_TORCH = """
import pickle, sys
sys.modules.update(torch=None, transformers=None, huggingface_hub=None)
import mindlayers as ml
model = ml.load(sys.argv[1])
with open(sys.argv[2], "rb") as file:
    calls = pickle.load(file)
with open(sys.argv[2], "wb") as file:
    pickle.dump([model.predict(*arguments) for arguments in calls], file)
"""


def clip(samples):
    time = np.arange(samples) / 16000
    noise = np.random.default_rng(samples).normal(0, 0.02, samples)
    return (0.3 * np.sin(2000 * time + 9000 * time**2) + noise).astype(np.float32)


class Original:
    """A model as transformers loads and feeds it."""

    def __init__(self, source, cls=None):
        config = transformers.AutoConfig.from_pretrained(source)
        cls = getattr(transformers, cls or config.architectures[0])
        self.module = cls.from_pretrained(source, dtype=torch.float32).eval()
        self.options = {"padding": True}
        if self.module.main_input_name == "input_ids":
            self.samples, self.prepare = TEXTS, transformers.AutoTokenizer.from_pretrained(source)
            self.prepare.pad_token = self.prepare.pad_token or self.prepare.eos_token
            self.prepare.padding_side = "right"
        elif self.module.main_input_name == "pixel_values":
            photos = data.chelsea(), data.coffee()[:, 100:411], data.astronaut()
            self.samples, self.options = list(map(Image.fromarray, photos)), {}
            self.prepare = AutoImageProcessor.from_pretrained(source, backend="pil")
        else:
            self.samples = [clip(9000), clip(5555), clip(7000)]
            self.prepare = transformers.AutoFeatureExtractor.from_pretrained(source)
            self.options = {"sampling_rate": 16000, "padding": not config.is_encoder_decoder}
            self.options["padding"] = self.options["padding"] or "max_length"

    def arguments(self, rows):
        """What the converted model takes for these rows of the samples."""
        raw = self.samples[rows]
        decoded = np.arange(2, 2 + len(raw) * (len(raw) + 3)).reshape(len(raw), -1)
        return (raw, decoded) if self.module.config.is_encoder_decoder else (raw,)

    def arrays(self, raw, *decoded):
        arrays = dict(self.prepare(raw, return_tensors="pt", **self.options))
        if not hasattr(self.module.config, "type_vocab_size"):
            arrays.pop("token_type_ids", None)
        return arrays | ({"decoder_input_ids": torch.tensor(decoded[0])} if decoded else {})

    @torch.no_grad()
    def outputs(self, arrays):
        return {k: y.numpy() for k, y in self.module(**arrays).items() if torch.is_tensor(y)}


def assert_close(found, wanted):
    """The relative error, which must be one of rounding."""
    error = np.abs(found - wanted).max() / np.abs(wanted).max()
    assert found.shape == wanted.shape
    assert error < 2e-4, error
    return error


def sentence_vectors(outputs, arrays):
    mask = arrays["attention_mask"].numpy()[:, :, None]
    mean = (outputs["last_hidden_state"] * mask).sum(1) / mask.sum(1)
    return mean / np.linalg.norm(mean, axis=1, keepdims=True)


def assert_same_answers(model, original, path=None):
    """Compare a padded batch and one sample, and give the largest relative error.

    With a `path`, the answers come from that file, in a process that cannot import PyTorch.
    """
    calls = [original.arguments(rows) for rows in (slice(3), slice(1, 2))]
    if path is None:
        answers = [ml.from_json(model.to_json()).predict(*arguments) for arguments in calls]
    else:
        exchange = path.with_suffix(".pickle")
        exchange.write_bytes(pickle.dumps(calls))
        subprocess.run([sys.executable, "-c", _WITHOUT_TORCH, path, exchange], check=True, cwd=ROOT)
        answers = pickle.loads(exchange.read_bytes())
    errors = []
    for arguments, found in zip(calls, answers):
        wanted = original.outputs(arrays := original.arrays(*arguments))
        if isinstance(found, dict):
            errors += [assert_close(found[name], wanted[name]) for name in wanted]
        else:
            errors.append(assert_close(found, sentence_vectors(wanted, arrays)))
    found = model["network"].predict(**{name: x.numpy() for name, x in arrays.items()})
    assert found.keys() == wanted.keys()
    return max(*errors, *(assert_close(found[name], wanted[name]) for name in wanted))


def task_for(model, original):
    """Inputs, targets and a loss that suit the model's outputs."""
    arguments = original.arguments(slice(2))
    x, outputs = arguments if len(arguments) > 1 else arguments[0], model.predict(*arguments)
    if not isinstance(outputs, dict):
        return x, np.roll(outputs, 1, axis=1), L.MSELoss()
    if "logits" not in outputs:
        return x, {"pooler_output": np.roll(outputs["pooler_output"], 1, axis=1)}, L.MSELoss()
    if (blank := model.metadata.get("generation", {}).get("blank_token")) is not None:
        return x, model["tokenizer"].predict(["A CAT", "TO"])["input_ids"], L.CTCLoss(blank)
    if outputs["logits"].ndim == 2:
        return x, outputs["logits"].argmin(1), L.CrossEntropyLoss()
    labels = np.ones(outputs["logits"].shape[:2], int)
    if len(arguments) == 1:  # a label for each token, and none for the padding
        labels = [[1] * n for n in model["tokenizer"].predict(x)["attention_mask"].sum(1)]
    return x, labels, L.CrossEntropyLoss()


def assert_fine_tunes(model, original, adapted, rate=1e-3, epochs=2):
    """Train adapters on the `adapted` parts, and then all weights. Each must lower the loss."""
    x, y, loss = task_for(model, original)
    ml.seed(0)
    for variant, lr in (ml.training.add_lora(model, adapted, rank=2), rate), (model, rate / 10):
        trainer = ml.training.Trainer(variant, loss, ml.training.Adam(lr=lr))
        # Two rows would spoil batch norm's statistics, which `evaluate` then uses.
        for name, statistic in variant.named_parameters().items():
            if "running_" in name:
                statistic.trainable = False
        before = trainer.evaluate(x, y)["loss"]
        trainer.fit(x, y, epochs=epochs, batch_size=2)
        assert trainer.evaluate(x, y)["loss"] < before
