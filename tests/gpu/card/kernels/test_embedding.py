import numpy as np
import pytest

from mindlayers._backends import HOST, IndexRange, current_backend, to_host
from mindlayers._errors import InputError
from mindlayers.compat.reference.embedding import scatter_add_rows, take_rows
from mindlayers.compat.reference.scatter import combine_rows
from tests.gpu.card.kernels.compare import check, on_card, run_override, values


@pytest.mark.parametrize("count, width", [(0, 3), (1, 1), (7, 33), (129, 2), (2100, 1)])
def test_take_and_scatter(precision, count, width):
    ids = np.random.default_rng(0).integers(11, size=count)
    check(take_rows, precision, values(precision, 13, width), ids, tolerance=0)
    check(scatter_add_rows, precision, values(precision, count, width), ids, 13)


@pytest.mark.parametrize("function", ["add", "multiply", "maximum", "minimum"])
def test_other_folds(precision, function):
    table, rows = values(precision, 5, 3), values(precision, 9, 3)
    table[0, 0] = rows[1, 1] = np.nan
    check(combine_rows, precision, table, np.array([0, 3, 3, 1, 0, 3, 1, 1, 0]), rows, function)


def test_repeated_ids_are_summed_in_the_order_of_the_host():
    ids = np.random.default_rng(0).integers(3, size=2500).astype(np.int32)
    rows = values("float32", 2500, 2) ** 9
    expected = scatter_add_rows(HOST.contexts["float32", False], rows, ids, 3)
    found = run_override(scatter_add_rows, "float32", rows, ids, 3)
    np.testing.assert_array_equal(found.get(), expected)


def test_flagged_ids_touch_no_memory():
    ids, table = np.array([2, 4, -9, 2**40]), np.ones((4, 3), np.float32)
    assert run_override(take_rows, "float32", table, ids).get().sum(1).tolist() == [3, 0, 0, 0]
    summed = run_override(scatter_add_rows, "float32", table, ids, 4)
    assert summed.get().sum(1).tolist() == [0, 0, 3, 0]


@pytest.mark.parametrize(
    "dtype, first", [("int64", 10), ("int64", -(2**63)), ("int8", -1), ("uint64", 2**64 - 100)]
)
def test_the_first_bad_index_is_the_one_reported(dtype, first):
    ids = np.zeros(900, dtype)
    ids[[300, 301, 899]] = first, 11, 12
    backend, on_the_card = current_backend(), on_card(ids)
    backend.check_indices(on_the_card[:300], IndexRange("token", 0, 1))
    backend.check_indices(on_the_card, IndexRange("label", 0, 10, ignored=-100))
    backend.check_indices(on_the_card, IndexRange("later", 5, 6))
    with pytest.raises(InputError, match=f"every label to be from 0 to 9, found {first}$"):
        to_host(on_the_card)
    np.testing.assert_array_equal(to_host(on_the_card), ids)


def test_ignored_labels_pass():
    labels = on_card(np.array([0, -100, 9]))
    current_backend().check_indices(labels, IndexRange("label", 0, 10, ignored=-100))
    assert current_backend().fault_flag().get().tolist() == [0]
    to_host(labels)
    assert current_backend().fault_flag() is None
