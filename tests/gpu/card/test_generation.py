import mindlayers as ml
from mindlayers._generation.network import Network
from tests.generation.causal import recomputed, transformer


def test_a_cache_on_the_card_gives_the_hosts_tokens(monkeypatch):
    model, prompts = transformer(context=10), [[1, 2, 3], [4]]
    with ml.use_device("cpu"):
        expected = [recomputed(model, prompt, 4) for prompt in prompts]
    monkeypatch.delattr(Network, "last_logits")
    assert ml.generate(model, prompts, 4).tolist() == expected
