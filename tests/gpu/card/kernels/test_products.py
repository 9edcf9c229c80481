import numpy as np
import pytest

import mindlayers as ml
from mindlayers._backends import current_backend
from mindlayers.compat.reference.linear import matmul
from tests.gpu.card.kernels.compare import check, on_card, values

VIEWS = {
    "packed": lambda a: a[:, :, :4, :4].copy(),
    "transposed": lambda a: a[:, :, :4, :4].swapaxes(2, 3),
    "part": lambda a: a[:, :, 1:5, 2:6],
    "gaps": lambda a: a[:, :, ::2, ::2],
    "reversed": lambda a: a[::-1, ::-1, 3::-1, :4],
    "heads": lambda a: a.reshape(2, 8, 3, 8).swapaxes(1, 2)[:, :, :4, :4],
    "one sample": lambda a: a[:1, :, :4, :4],
    "one matrix": lambda a: a[0, 0, :4, :4],
}


@pytest.mark.parametrize(
    "left, right",
    [
        ((5, 7), (7, 3)),
        ((1, 7), (7, 1)),
        ((5, 1), (1, 3)),
        ((2, 5, 7), (7, 3)),
        ((5, 7), (2, 7, 3)),
        ((2, 3, 5, 7), (2, 3, 7, 1)),
        ((3, 0), (0, 2)),
        ((0, 5, 7), (7, 3)),
    ],
    ids=str,
)
def test_shapes(precision, left, right):
    check(matmul, precision, values(precision, *left), values(precision, *right, seed=1))


def test_every_pair_of_layouts():
    a, b = values("float32", 2, 3, 8, 8), values("float32", 2, 3, 8, 8, seed=1)
    k = current_backend().contexts["float32", False]
    for left in VIEWS.values():
        for right in VIEWS.values():
            found = matmul(k, left(on_card(a)), right(on_card(b)))
            np.testing.assert_allclose(found.get(), left(a) @ right(b), atol=1e-5)


@pytest.mark.parametrize(
    "precision, held_as, route",
    [
        ("float16", "float16", ("float16", "32F")),
        ("float16", "float32", ("float32", "32F_FAST_16F")),
        ("bfloat16", "bfloat16", ("float32", "32F_FAST_16BF")),
        ("float32", "float32", ("float32", "32F")),
    ],
)
@pytest.mark.parametrize("batch", [(), (2, 3)], ids=str)
def test_16_bit_products_ask_for_tensor_cores_and_copy_nothing(
    precision, held_as, route, batch, traffic
):
    a = on_card(values(held_as, *batch, 8, 16))
    with traffic() as seen:
        matmul(current_backend().contexts[precision, False], a, a.swapaxes(-1, -2))
    assert (seen[route], seen["products"], seen["launches"]) == (1, 1, 0)


@pytest.mark.parametrize(
    "equation", ["ij,kj->ki", "bqhd,bkhd->bhqk", "ijk,kj->i", "i,i->", "ij,ij->j", "iz,zj->ij"]
)
def test_einsum_and_its_gradient_ask_for_tensor_cores(equation, traffic):
    sizes = {"b": 2, "d": 4, "h": 3, "i": 2, "j": 3, "k": 5, "q": 6, "z": 0}
    terms = equation.partition("->")[0].split(",")
    arrays = [values("float16", *map(sizes.get, term), seed=n) for n, term in enumerate(terms)]

    def results():
        with ml.Tape() as tape:
            inputs = [tape.watch(ml.Tensor(array)) for array in arrays]
            y = ml.ops.einsum(equation, *inputs)
            loss = (y * y).sum()
        return [y.numpy(), *(g.numpy() for g in tape.gradients(loss, inputs).values())]

    with ml.use_device("cpu"):
        expected = results()
    with traffic() as seen:
        found = results()
    assert seen["float32", "32F_FAST_16F"] == seen["products"] >= ("z" not in equation)
    for wanted, array in zip(expected, found, strict=True):
        np.testing.assert_allclose(array, wanted, rtol=4e-3, atol=1e-2, strict=True)


def test_float16_products_are_summed_in_float32():
    ones = on_card(np.ones((1, 5001), np.float16))
    assert matmul(current_backend().contexts["float16", False], ones, ones.T).get().item() == 5001


def times_identity(x):
    identity = np.broadcast_to(np.eye(16, dtype=np.float32), x.shape)
    return matmul(current_backend().contexts["float32", False], on_card(x), on_card(identity)).get()


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_multiplying_by_the_identity_is_exact(batch):
    x = values("float32", *batch, 16, 16)
    np.testing.assert_array_equal(times_identity(x), x)


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_tf32_is_used_when_asked_for(batch, traffic):
    x = values("float32", *batch, 16, 16)
    with ml.use_device("cuda", tf32=True) as device, traffic() as seen:
        np.testing.assert_allclose(times_identity(x), x, rtol=1e-3)
    assert device.tf32
    assert seen["float32", "32F_FAST_TF32"] == 1
