"""The host's tests of extreme values and of sums, which must hold on the card too."""

import numpy as np
import pytest

from tests import test_scenarios
from tests.ops.arrays import test_reductions
from tests.ops.sequence import test_activations, test_attention, test_losses, test_norms
from tests.ops.sequence import test_noise_and_embedding as test_embedding

test_softmax = test_activations.test_softmax_keeps_rows_apart_and_survives_extremes
test_mean = test_scenarios.test_the_mean_of_many_float16_rows_is_the_float64_one
test_masked_row = test_attention.test_a_fully_masked_row_gives_no_nan
test_attention_dropout = (
    test_attention.test_dropout_is_the_same_for_any_blocks_and_has_the_right_gradient
)
test_repeated_ids = test_embedding.test_many_repeated_ids_are_summed_in_float32
test_bad_losses = test_losses.test_bad_input_is_named
test_half_losses = test_losses.test_half_precision_losses_are_summed_in_float32
test_mean_of_nothing = test_losses.test_the_mean_of_nothing_is_zero
test_rescaling = test_reductions.test_rescaling_keeps_special_values_and_small_differences


def test_norms_of_large_values():
    test_reductions.test_norms_and_spreads_are_right_wherever_they_fit("float32", 1e20)


@pytest.mark.parametrize("make", test_norms.NORMS)
def test_float16_values_whose_squares_overflow_are_still_normalised(make):
    test_norms.test_values_whose_squares_overflow_are_still_normalised(make, "float16", 2.0**13)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_statistics_of_5000_narrow_rows_do_not_drift(dtype):
    test_norms.test_statistics_of_many_rows_do_not_drift(dtype)


@pytest.mark.parametrize("seed", range(12))
def test_attention_in_blocks_matches_pytorch(seed, monkeypatch):
    test_attention.test_attention_matches_pytorch(np.random.default_rng(seed), monkeypatch)
