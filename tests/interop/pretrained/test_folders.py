"""What `from_pretrained` takes from a folder, and what it refuses."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._cli.main import main
from mindlayers.interop import from_pretrained
from mindlayers.interop._pretrained.generation import generation_settings
from mindlayers.interop._pretrained.spec_augment import _spans
from tests.interop.pretrained import tiny
from tests.interop.pretrained.comparing import TEXTS, Original, assert_same_answers


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    folder = tiny.saved("bert", tmp_path_factory.mktemp("tagger"))
    return folder, from_pretrained(folder)


@pytest.fixture
def folder(tagger, tmp_path):
    return shutil.copytree(tagger[0], tmp_path / "model")


def edit(path, **changes):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def test_labels_and_the_module_tree(tagger):
    model, original = ml.from_json(tagger[1].to_json()), Original(tagger[0])
    best = original.outputs(arrays := original.arrays(TEXTS))["logits"].argmax(2)
    names = np.where(arrays["attention_mask"], np.array(["bad", "good", "neither"])[best], "")
    assert model.classify(TEXTS).tolist() == names.tolist()
    assert model["bert"] is model["network"]["bert"]
    model["bert.encoder.layer"].freeze()
    frozen = {name for name, p in model.named_parameters().items() if not p.trainable}
    assert frozen == {f"network.{n}" for n in original.module.state_dict() if ".layer." in n}


def test_masks_and_types_may_be_left_out(tagger):
    network, original = tagger[1]["network"], Original(tagger[0])
    ids = torch.tensor([[4, 5, 6, 7]])
    for more in {}, {"token_type_ids": ids // 6}, {"attention_mask": ids // 6}:
        wanted = original.outputs({"input_ids": ids, **more})["logits"]
        np.testing.assert_allclose(network.predict(ids, **more)["logits"], wanted, atol=1e-6)


@pytest.mark.parametrize("texts", [TEXTS, ["a very good", "it was a"]])  # 3 tokens, as 3 classes
def test_the_loss_for_a_label_on_each_token_is_that_of_transformers(tagger, texts):
    model, original = tagger[1], Original(tagger[0])
    arrays = original.arrays(texts)
    labels = torch.where(arrays["attention_mask"] > 0, arrays["input_ids"] % 3, -100)
    wanted = original.module(**arrays, labels=labels).loss.item()
    listed = [row[row >= 0].tolist() for row in labels]
    for part, x, y in (
        (model, texts, labels),
        (model, texts, listed),
        (model["network"], arrays, labels),
    ):
        trainer = ml.training.Trainer(
            part, L.CrossEntropyLoss(), ml.training.SGD(), metrics=["accuracy"]
        )
        assert trainer.evaluate(x, y, batch_size=2)["loss"] == pytest.approx(wanted, 1e-5)
    trainer.model = model
    with pytest.raises(ml.InputError, match=r"row 1: expected a label for each of the text's \d"):
        trainer.evaluate(texts, [listed[0], listed[1][1:], *listed[2:]])


def test_the_command_converts_a_folder(tagger, tmp_path):
    for _ in range(2):  # the second time loses nothing
        assert main(["convert", f"hf:{tagger[0]}", str(tmp_path / "model.json")]) == 0
    assert ml.load(tmp_path / "model.json").to_json() == tagger[1].to_json()


def test_a_long_text_is_cut_only_if_that_was_asked_for(tagger, tmp_path):
    long, path = " ".join(TEXTS * 200), str(tmp_path / "model.json")
    with pytest.raises(ml.InputError, match="at most 512 tokens"):
        tagger[1].predict([long])
    assert main(["convert", f"hf:{tagger[0]}", path, "--too-long", "cut"]) == 0
    assert ml.load(path).predict([long])["logits"].shape == (1, 512, 3)


@pytest.mark.parametrize(
    ("scans", "reason"),
    [
        (True, r"in MambaMixer at 'layers.0.mixer', line \d+ of modeling_mamba.py calls associati"),
        (False, "other steps for each length of text"),
    ],
)
def test_a_refusal_says_what_where_and_what_to_do(tmp_path, scans, reason):
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "state_size": 2, "vocab_size": 40}
    config = transformers.MambaConfig(**sizes, use_associative_scan=scans)
    transformers.MambaModel(config).save_pretrained(tmp_path)
    with pytest.raises(ml.FormatError, match=f"{reason}.*Choose a model of another") as caught:
        from_pretrained(tmp_path)
    assert "ASSERT" not in str(caught.value)


def test_a_failure_inside_pytorch_is_told_in_our_words():
    class Counting(torch.nn.Module):
        def forward(self, x):
            return x * len(x.untyped_storage())

    with pytest.raises(ml.FormatError, match=r"line \d+ of test_folders.py uses a feature.*Write"):
        ml.interop.from_torch(Counting(), (torch.ones(2, 3),))


def test_no_code_of_the_folder_runs_and_no_other_weights_are_read(folder):
    original = Original(folder)
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    torch.save({}, folder / "adapter_model.bin")
    edit(
        folder / "config.json",
        auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"},
        transformers_weights="adapter_model.bin",
        _attn_implementation="no such attention",
        _attn_implementation_internal="no such attention",
    )
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Words", "own.Words"]})
    assert_same_answers(from_pretrained(folder), original)
    assert not (folder / "ran").exists()


def without_head(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    kept = {name: x.clone() for name, x in weights.items() if "classifier" not in name}
    safetensors.torch.save_file(kept, folder / "model.safetensors")


def sharded(name):
    def change(folder):
        (folder / "model.safetensors").unlink()
        torch.save({}, folder / "weights.bin")
        edit(folder / "model.safetensors.index.json", weight_map={"classifier.bias": name})

    return change


DAMAGE = {
    "never opened": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    r"weights\.bin.*expected safetensors": sharded("weights.bin"),
    "inside the model's folder": sharded("../model.safetensors"),
    r"model\.safetensors.*expected safetensors": lambda f: (f / "model.safetensors").write_text(
        "x"
    ),
    r"needs the weight 'classifier\.\w+' and 1 more": without_head,
    r"config\.json.*expected JSON": lambda f: (f / "config.json").write_text("{"),
    "with a config.json": lambda f: (f / "config.json").unlink(),
    "own code is never run": lambda f: edit(f / "config.json", model_type="new", auto_map={}),
    "has no model 'pipeline'": lambda f: edit(f / "config.json", architectures=["pipeline"]),
    "quantised": lambda f: edit(f / "config.json", quantization_config={"bits": 4}),
    "cannot be loaded": lambda f: edit(f / "config.json", hidden_size=8),
    "no such folder": shutil.rmtree,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_folder_is_refused_by_name(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(ml.FormatError, match=message) as caught:
        from_pretrained(folder)
    assert str(folder) in str(caught.value)


def test_the_steps_of_a_sentence_model(folder):
    steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    listed = [{"path": p, "type": f"sentence_transformers.models.{n}"} for p, n in steps.items()]
    (folder / "modules.json").write_text(json.dumps(listed))
    modes = "cls_token", "max_tokens", "mean_sqrt_len_tokens", "lasttoken"
    edit(folder / "1_Pooling/config.json", **{f"pooling_mode_{mode}": True for mode in modes})
    edit(folder / "2_Dense/config.json", activation_function="torch.nn.modules.activation.Tanh")
    weight = torch.randn(3, 64) / 9
    safetensors.torch.save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    found, original = from_pretrained(folder).predict(TEXTS), Original(folder, "BertModel")
    for text, vector in zip(TEXTS, found):
        (x,) = original.outputs(original.arrays([text]))["last_hidden_state"]
        pooled = np.concatenate([x[0], x.max(0), x.sum(0) / len(x) ** 0.5, x[-1]])
        np.testing.assert_allclose(vector, np.tanh(weight.numpy() @ pooled), atol=1e-5)


def test_a_language_model_keeps_its_settings_and_uses_our_fused_ops(tmp_path):
    tiny.saved("llama", tmp_path, max_position_embeddings=8)
    edit(tmp_path / "generation_config.json", eos_token_id=[3, 5], top_k=7, do_sample=True)
    model = from_pretrained(tmp_path)
    settings = model.metadata["generation"]
    assert (settings["stop_tokens"], settings["context_length"], settings["top_k"]) == (
        [3, 5],
        8,
        7,
    )
    assert "message.content" in settings["chat_template"]
    assert model["lm_head.weight"] is model["model.embed_tokens.weight"]
    for name in "rms_norm", "repeat", "attention":
        assert f'"{name}"' in model.to_json()
    with pytest.raises(ml.InputError, match="at most 8 tokens"):
        model.predict(TEXTS)


@pytest.mark.parametrize(
    ("given", "tokens"),
    [
        ({"forced_decoder_ids": [[1, None], [2, 8]]}, [2, None, 8, 9]),
        ({"language": "french", "task": "translate"}, [2, 6, 7, 9]),
        ({"lang_to_id": None, "forced_decoder_ids": [[1, 9]]}, [2, 9]),
    ],
)
def test_whispers_opening_tokens(tmp_path, given, tokens):
    known = {"lang_to_id": {"<|en|>": 5, "<|fr|>": 6}, "no_timestamps_token_id": 9}
    known |= {"task_to_id": {"translate": 7, "transcribe": 8}, "decoder_start_token_id": 2}
    edit(tmp_path / "generation_config.json", **known | given)
    config = transformers.WhisperConfig()
    assert generation_settings(tmp_path, config, None)["start_tokens"] == tokens


def test_spec_augment_hides_what_it_does_in_transformers():
    from transformers.models.wav2vec2.modeling_wav2vec2 import _compute_mask_indices

    torch.manual_seed(0)
    np.random.seed(0)
    mask = (torch.arange(60) < torch.tensor([[60], [25]])).repeat(20, 1)
    ours, theirs = (
        np.concatenate([np.asarray(spans((40, 60), 0.3, 5, mask, 2)) for _ in range(50)])
        for spans in (_spans, _compute_mask_indices)
    )
    assert not ours[1::2, 25:].any()
    np.testing.assert_allclose(
        *(x.reshape(-1, 2, 12, 5).mean((0, 3)) for x in (ours, theirs)), atol=0.06
    )
