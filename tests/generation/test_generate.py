import io
import threading

import numpy as np
import pytest
import tokenizers

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._cli.main import main
from tests.generation.causal import (
    counting,
    fixed_scores,
    language_model,
    recomputed,
    transformer,
)


def test_each_of_uneven_prompts_gives_what_it_gives_alone():
    model, prompts = transformer(), [[1, 2, 3], [4], list(range(20)), [5, 6, 7, 8, 9]]
    expected = [recomputed(model, prompt, 6) for prompt in prompts]
    assert ml.generate(model, prompts, 6).tolist() == expected
    assert np.column_stack(list(ml.generate(model, prompts, 6, stream=True))).tolist() == expected
    padded = {"input_ids": [[1, 2, 3], [0, 0, 4]], "attention_mask": [[1, 1, 1], [0, 0, 1]]}
    assert ml.generate(model, padded, 6).tolist() == expected[:2]
    assert ml.generate(model, np.array([prompts[0]], np.int32), 0).shape == (1, 0)
    assert list(ml.generate(model, np.array(prompts[0]), 6, stream=True)) == expected[0]


def test_threads_share_a_model():
    model, found = transformer(), {}

    def work(token):
        found[token] = ml.generate(model, [token], 9).tolist()

    threads = [threading.Thread(target=work, args=(token,)) for token in range(3)]
    for act in threading.Thread.start, threading.Thread.join:
        list(map(act, threads))
    assert found == {token: recomputed(model, [token], 9) for token in range(3)}


def test_a_sequence_ends_with_its_stop_token_and_is_padded():
    model = counting(stop_tokens=[5], padding_token=0)
    assert ml.generate(model, [[3], [5, 1]]).tolist() == [[4, 5, 0, 0], [2, 3, 4, 5]]
    assert ml.generate(model, [3], 4, stop_tokens=[]).tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_p": 0.65}, [0, 4, 0, 3]),
        ({"top_k": 2, "top_p": 0.55}, [0, 1, 0, 0]),
    ],
)
@pytest.mark.parametrize("ends_in_softmax", [False, True])
def test_tokens_are_drawn_by_their_probabilities(options, weights, ends_in_softmax):
    model = fixed_scores(np.log([1, 4, 2, 3] + [1e-12] * 300))
    model = ml.Sequential([model, L.Softmax(-1)]) if ends_in_softmax else model
    drawn = ml.generate(model, [[0]] * 20, 100, **{"temperature": 1, **options}, seed=0)
    shares = np.bincount(drawn.ravel(), minlength=4) / drawn.size
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.03)
    assert (shares > 0).tolist() == [weight > 0 for weight in weights]


def test_seeds_repeat_the_draws():
    def draw(**seed):
        return ml.generate(fixed_scores(np.zeros(9)), [0], 20, temperature=1, **seed).tolist()

    assert draw(seed=1) == draw(seed=1) != draw(seed=2)
    ml.seed(3)
    first, second = draw(), draw()
    ml.seed(3)
    assert draw() == first != second


@pytest.mark.parametrize(
    "make", [transformer, lambda context: language_model(abs, context=context)]
)
def test_passing_the_context_length_is_an_error(make):
    model = make(context=12)
    assert ml.generate(model, [1, 2]).tolist() == recomputed(model, [1, 2], 11)
    for prompt, count in ([1, 2], 12), ([1] * 30, None):
        with pytest.raises(ml.InputError, match="context length is 12 tokens"):
            ml.generate(model, prompt, count)
    model.metadata["generation"] = {"context_length": 12}
    with pytest.raises(ml.InputError, match=r"context length.*lower max_new_tokens to 10"):
        ml.generate(model, [1, 2], 11, stream=True)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("hello", {}, "no Tokenizer"),
        ([[1], []], {}, "prompt 1: expected at least one token"),
        ([[1.5]], {}, "whole numbers"),
        ([[[1]]], {}, "found 3 axes"),
        ([1, 99], {}, "from 0 to 9, found 99"),
        ([1, -1], {}, "from -1 to 1"),
        (None, {}, "found None"),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"temperature": np.nan}, "temperature"),
        ([1], {"top_p": 0}, "top_p"),
        ([1], {"top_k": 0}, "top_k"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
    ],
)
def test_bad_arguments_are_named(prompt, options, message):
    with pytest.raises(ml.MindLayersError, match=message):
        ml.generate(counting(), prompt, **options)


def test_bad_models_are_named():
    with pytest.raises(ml.InputError, match="finite scores"):
        ml.generate(fixed_scores([np.nan, 1]), [0])
    with pytest.raises(ml.InputError, match="scores of shape"):
        ml.generate(L.Identity(), [0])
    with pytest.raises(ml.SettingError, match=r"\['stop_tokens'\]"):
        ml.generate(counting(stop_tokens="5"), [0])


def reciting(text, **settings):
    """A model with a token for each byte, which follows each byte of `text` with the next."""
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary = {letter: i for i, letter in enumerate(sorted(splitter.alphabet()))}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    made.pre_tokenizer, made.decoder = splitter, tokenizers.decoders.ByteLevel()
    ids, scores = made.encode(text).ids, np.zeros((256, 256))
    scores[ids[:-1], ids[1:]] = 9
    model = ml.Sequential([L.Tokenizer(made.to_str()), L.Embedding(256, 256, weight=scores)])
    model.metadata["generation"] = {"stop_tokens": ids[-1:], **settings}
    return model


def test_text_is_streamed_in_whole_characters():
    model = reciting("ab é🙂!.")
    assert list(ml.generate(model, "a", stream=True)) == ["b", " ", "é", "🙂", "!"]
    assert ml.generate(model, ["a", "ab é"]) == ["b é🙂!", "🙂!"]
    assert ml.generate(model, "ab ", 3) == "é\ufffd"


def test_a_fitted_tokenizer_keeps_the_space_before_the_first_word():
    tokenizer = L.Tokenizer.fit(["one two three"] * 9, 40, max_length=5)
    ids, size = tokenizer.predict("one two three")["input_ids"][0], tokenizer.vocab_size
    scores = np.zeros((size, size))
    scores[ids[:-1], ids[1:]] = 9
    model = ml.Sequential([tokenizer, L.Embedding(size, size, weight=scores), L.Identity()])
    assert ml.generate(model, "one", 2) == " two three"
    with pytest.raises(ml.InputError, match="context length of 5"):
        ml.generate(model, "one " * 9, 1)


TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}{{ turn }}"


def said(text):
    return [{"role": "user", "content": text}]


def test_messages_go_through_the_chat_template():
    model = reciting(">yes.", chat_template=TEMPLATE, special_tokens={"turn": ">"})
    assert ml.generate(model, said("{{ 1 / 0 }}")) == "yes"
    assert ml.generate(model, [said("a"), said("bc")]) == ["yes", "yes"]
    with pytest.raises(ml.InputError, match="no chat template"):
        ml.generate(reciting("ab"), said("a"))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{% include 'other' %}", "no loader"),
        ("{{ 'a' * 10 ** 7 }}", "10,000,000 characters"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "time"),
        ("{% if %}", "TemplateSyntaxError"),
        ("{{ raise_exception('roles must alternate') }}", "refuses.*roles must alternate"),
    ],
)
def test_a_template_is_confined(template, message):
    with pytest.raises(ml.MindLayersError, match=message):
        ml.generate(reciting("ab", chat_template=template), said("a"))


def test_the_command_prints_text_that_stays_text(tmp_path, capsys, monkeypatch):
    path = str(tmp_path / "model.json")
    reciting(">a\n\x1b[b.", chat_template=TEMPLATE + ">").save(path)
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeff>a\r\n"))
    assert main(["generate", path, "hi", "--system", "be brief"]) == 0
    assert main(["generate", path, "-", "--max-new-tokens", "1"]) == 0
    assert capsys.readouterr().out == "a\n\\x1b[b\n\n\n"
    counting().save(path)
    assert main(["generate", path, "hi"]) == 2
    assert "the model has no Tokenizer" in capsys.readouterr().err
