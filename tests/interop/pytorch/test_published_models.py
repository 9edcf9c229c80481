"""The examples' models, with their published weights, against PyTorch and transformers."""

import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from skimage import data
from tokenizers import Tokenizer
from torch.nn import functional as F

import mindlayers as ml
from tests.hub import download
from tests.interop.pytorch.comparing import assert_same_outputs

ROOT = Path(__file__).parents[3]


@pytest.fixture
def example(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module


@pytest.fixture
def resnet_weights():
    download("microsoft/resnet-50", "config.json")
    download("timm/resnet18.a1_in1k", "config.json")
    return download("timm/resnet18.a1_in1k", "model.safetensors")


def resnet_in_pytorch(state, x):
    def unit(x, conv, norm, stride):
        weight = state[f"{conv}.weight"]
        keys = "running_mean", "running_var", "weight", "bias"
        y = F.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        return F.batch_norm(y, *(state[f"{norm}.{key}"] for key in keys))

    x = F.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for name in (f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)):
        halves = f"{name}.downsample.0.weight" in state
        y = unit(x, f"{name}.conv1", f"{name}.bn1", 1 + halves).relu()
        shortcut = unit(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if halves else x
        x = (unit(y, f"{name}.conv2", f"{name}.bn2", 1) + shortcut).relu()
    return F.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


def test_resnet18_gives_pytorchs_logits_and_names_the_photographs(
    example, resnet_weights, tmp_path
):
    example("resnet18").pretrained().save("resnet18.json", durable=False)
    photos = data.chelsea(), data.coffee()
    x = np.stack([photo[:224, 100:324].transpose(2, 0, 1) for photo in photos]) / np.float32(64) - 2
    wanted = resnet_in_pytorch(safetensors.torch.load_file(resnet_weights), torch.tensor(x))
    np.testing.assert_allclose(ml.load("resnet18.json").predict(x), wanted, rtol=0, atol=1e-4)

    files = [tmp_path / "cat.jpg", tmp_path / "coffee.png"]
    for photo, file in zip(photos, files):
        Image.fromarray(photo).save(file)
    command = [sys.executable, "-m", "mindlayers", "predict", tmp_path / "resnet18.json", *files]
    printed = subprocess.check_output([*command, "--top", "1"], cwd=ROOT, text=True)
    assert printed.index("Egyptian cat") < printed.index("espresso")  # classes 285 and 967


def test_fine_tuning_changes_only_the_head(example, resnet_weights, capsys):
    example("fine_tune_resnet18").main()
    accuracy = capsys.readouterr().out.partition("held-out accuracy: ")[2].partition("%")[0]
    assert int(accuracy) >= 90
    before, after = safetensors.torch.load_file(resnet_weights), ml.load("textures.json")
    changed = [
        n for n, p in after.named_parameters().items() if not np.array_equal(p.numpy(), before[n])
    ]
    assert changed == ["fc.weight", "fc.bias"]


def test_distilgpt2_is_stored_once_and_gives_the_same_greedy_tokens(example):
    name = "distilbert/distilgpt2"
    files = "tokenizer.json", "config.json", "model.safetensors"
    vocabulary, *_ = [download(name, file) for file in files]
    prompt = Tokenizer.from_file(vocabulary).encode("The best way to learn a language is").ids
    reference = transformers.GPT2LMHeadModel.from_pretrained(name)
    wanted = reference.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
    weights = reference.num_parameters()
    del reference

    distilgpt2, path = example("distilgpt2"), Path("distilgpt2.json")
    distilgpt2.pretrained().save(path, durable=False)
    model, size = ml.load(path), path.stat().st_size
    path.unlink()
    assert model["lm_head.weight"] is model["wte.weight"]
    assert size == pytest.approx(weights * 4 * 4 / 3, rel=0.001)  # float32, in base64
    assert prompt + distilgpt2.greedy(model, prompt, 20) == wanted[0].tolist()


SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def text(batch, length):
    kept = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return torch.randint(50, (batch, length)), kept.long()


@pytest.mark.parametrize(
    ("name", "settings", "inputs"),
    [
        ("BertModel", {"vocab_size": 50, "intermediate_size": 32}, text),
        ("LlamaForCausalLM", {"vocab_size": 50, "intermediate_size": 32, "use_cache": False}, text),
        ("GPT2LMHeadModel", {"vocab_size": 50, "use_cache": False}, lambda *n: text(*n)[:1]),
        ("ViTModel", {"image_size": 32}, lambda batch, _: (torch.randn(batch, 3, 32, 32),)),
    ],
)
def test_architectures_of_transformers_convert_directly(name, settings, inputs):
    cls = getattr(transformers, name)
    module = cls(cls.config_class(**SMALL, **settings))
    model = ml.interop.from_torch(module, inputs(1, 5))
    with ml.Tape(training=True):  # it needs no acceptance
        model(*inputs(2, 5))
    assert dict(module.named_parameters()).keys() <= model.named_parameters().keys()
    for sizes in (3, 7), (1, 1):
        assert_same_outputs(model, module, *inputs(*sizes), tolerance=1e-5)
