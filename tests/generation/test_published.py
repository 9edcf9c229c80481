"""Greedy tokens equal those of transformers, for small random models of published designs."""

import json

import numpy as np
import pytest
import torch
import transformers

import mindlayers as ml
from mindlayers._generation.network import Network
from tests.cases import floats
from tests.interop.pretrained.tiny import saved

COMMON = {"vocab_size": 61, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
ROTARY = {
    **COMMON,
    "hidden_size": 24,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "initializer_range": 0.5,
}
DESIGNS = {
    "gpt2": {**COMMON, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5},
    "mistral": {**ROTARY, "sliding_window": 5},
    "t5": {
        **COMMON,
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 16,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
        "initializer_factor": 4.0,
    },
}
RULES = [
    {},
    {"repetition_penalty": 1.7, "min_new_tokens": 9, "forced_eos_token_id": 2},
    {"no_repeat_ngram_size": 2, "suppress_tokens": [*range(5, 55)], "bad_words_ids": [[3, 4]]},
    {"forced_bos_token_id": 7, "min_length": 12, "begin_suppress_tokens": [*range(8, 40)]},
    {"encoder_repetition_penalty": 3.0, "encoder_no_repeat_ngram_size": 2},
    {"sequence_bias": [[[5], 3.0], [[5, 5], -50.0], [[13, 9], 50.0], [[5, 20], 9.0]]},
    {"exponential_decay_length_penalty": [2, 1.6], "bad_words_ids": [[2], [4]]},
]


@pytest.mark.parametrize("design", DESIGNS)
def test_greedy_tokens_equal_those_of_transformers(design, tmp_path, monkeypatch):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(design, **DESIGNS[design])
    kind = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
    original = getattr(transformers, kind).from_config(config).eval()
    original.save_pretrained(tmp_path)
    model = ml.from_json(ml.interop.from_pretrained(tmp_path).to_json())
    published, prompts = (
        dict(model.metadata["generation"]),
        [[5, 6, 7, 8, 9, 10, 11], [12, 13], [3]],
    )
    monkeypatch.delattr(Network, "last_logits")  # so every token has to come from the cache
    for rules in RULES:
        model.metadata["generation"] = published | rules
        for prompt, found in zip(prompts, ml.generate(model, prompts, 14)):
            ids = torch.tensor([prompt])
            options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 14, **rules}
            expected = original.generate(ids, do_sample=False, **options)[0].numpy()
            expected = expected[1 if config.is_encoder_decoder else len(prompt) :]
            np.testing.assert_array_equal(found, np.pad(expected, (0, len(found) - len(expected))))


def test_the_publishers_rules_come_with_the_model(tmp_path):
    rules = {name: value for some in RULES for name, value in some.items()}
    del rules["forced_bos_token_id"], rules["suppress_tokens"]
    rules["sequence_bias"] = [[[5], -np.inf], [[6, 7], 2.0]]
    written = json.dumps(rules | {"pad_token_id": -1})
    (saved("gpt2", tmp_path) / "generation_config.json").write_text(written)
    model = ml.from_json(ml.interop.from_pretrained(tmp_path).to_json())
    assert {name: model.metadata["generation"].get(name) for name in rules} == rules
    assert 5 not in ml.generate(model, [4], 3)


def test_a_prompt_may_be_what_a_tokeniser_gives(tmp_path):
    model = ml.interop.from_pretrained(saved("t5", tmp_path, initializer_factor=4.0))
    one = {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}
    assert ml.generate(model, one, 4).tolist() == ml.generate(model, [5, 6], 4).tolist()

    starts = [[0, 7, 8], [0, 9]]
    alone = [ml.generate(model, one | {"decoder_input_ids": row}, 4).tolist() for row in starts]
    padded = {name: [row, row] for name, row in one.items()}
    padded["decoder_input_ids"] = [[0, 7, 8], [0, 9, 0]]
    padded["decoder_attention_mask"] = [[1, 1, 1], [1, 1, 0]]
    assert ml.generate(model, padded, 4).tolist() == alone

    counting = ml.layers.Embedding(9, 9, weight=9 * np.roll(np.eye(9), 1, axis=1))
    assert ml.generate(counting, one, 2).tolist() == [7, 8]
    with pytest.raises(ml.InputError, match=r"also \['token_type_ids'\]"):
        ml.generate(counting, one | {"token_type_ids": [0, 0, 0]})


def test_whisper_transcribes_sound(tmp_path, monkeypatch):
    model = ml.interop.from_pretrained(saved("whisper", tmp_path, init_std=0.5))
    original = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path)
    clips = floats(2, 3000)
    features = model["audio"].predict(clips)["input_features"]
    expected = original.generate(torch.tensor(features), max_new_tokens=5)
    texts = transformers.AutoTokenizer.from_pretrained(tmp_path).batch_decode(
        expected, skip_special_tokens=True
    )
    monkeypatch.delattr(Network, "last_logits")
    assert ml.generate(model, features, 5).tolist() == expected.tolist()
    assert (
        ml.generate(model, list(clips), 5) == texts and ml.generate(model, clips[1], 5) == texts[1]
    )


def test_a_ctc_model_gives_its_transcript(tmp_path):
    model = ml.interop.from_pretrained(saved("wav2vec2", tmp_path))
    original = transformers.Wav2Vec2ForCTC.from_pretrained(tmp_path)
    processor = transformers.Wav2Vec2Processor.from_pretrained(tmp_path)
    clips, texts = [floats(3000), floats(2000, seed=1)], []
    for clip in clips:
        logits = original(**processor(clip, sampling_rate=16000, return_tensors="pt")).logits
        texts += processor.batch_decode(logits.argmax(-1))
    assert ml.generate(model, clips) == texts and ml.generate(model, clips[0]) == texts[0] != ""
