import pytest

from mindlayers.compat.reference.dropout import dropout
from mindlayers.compat.reference.random import Draw, keep_mask, random_words
from tests.gpu.card.kernels.compare import check, scrambled, values


@pytest.mark.parametrize("start", [0, 3, 7, 2**40 + 5])
@pytest.mark.parametrize("count", [0, 1, 8, 2048, 4999])
def test_words_are_those_of_numpys_philox(start, count):
    check(random_words, "float32", Draw(2**64 - 1, 2, 2**33, 4, start), count)


@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
def test_dropout(precision, rate):
    draw = Draw(1, 2, 3, 4, start=13)
    check(keep_mask, precision, draw, 105, rate)
    check(dropout, precision, values(precision, 3, 5, 7), draw, rate)


def test_a_mask_follows_the_order_of_the_axes_and_not_of_memory():
    check(dropout, "float32", scrambled(values("float32", 5, 7)), Draw(1, 2, 3, 4), 0.5)
