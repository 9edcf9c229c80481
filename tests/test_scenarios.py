"""Faults that users of other frameworks have met, each with the tests that rule it out here."""

import ast
import gc
import json
import weakref
from pathlib import Path

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.persistence import ENCODINGS, Holder, X

TESTS = Path(__file__).parent

# A test is "file::name", without ".py" or either "test_". A bare name is in this file.
SCENARIOS = {
    "A layer used at two depths comes back as two layers": [
        "persistence/round_trip::save_load_save_gives_the_same_bytes",
    ],
    "A tied weight is stored twice, and the copies drift apart in training": [
        "a_tied_embedding_is_stored_once_and_trains_as_one",
    ],
    "One of the encodings cannot express a tie": [
        "a_tied_embedding_is_stored_once_and_trains_as_one",
    ],
    "A tuple comes back as a list, or an integer key as a string": [
        "outputs_keep_their_containers",
        "persistence/round_trip::settings_and_metadata_keep_their_types",
    ],
    "A NumPy value in a setting breaks the save, or is changed by it": [
        "numpy_values_in_settings_are_restored_or_refused_by_name",
    ],
    "NaN or an infinity makes the file invalid JSON, or a zero loses its sign": [
        "persistence/round_trip::settings_and_metadata_keep_their_types",
        "persistence/round_trip::a_nan_setting_keeps_its_bits",
        "odd_weights_are_strict_json_and_keep_their_bits",
    ],
    "Nothing shows that a file's weights hold a NaN": ["persistence/commands::inspect_counts_nans"],
    "Saving a small view writes the whole array behind it": [
        "persistence/round_trip::views_are_saved_by_value",
    ],
    "Loading narrows an optimiser's moments to the type of their weights": [
        "float32_moments_of_float16_weights_keep_their_bits",
    ],
    "Writing narrow weights changes the live model, or overflows unnoticed": [
        "a_narrow_file_leaves_the_live_model_and_the_compute_type_alone",
        "persistence/quantize::an_overflow_is_refused",
    ],
    "State that the first step creates is missing after a load": [
        "training/resume::any_stop_resumes_to_the_same_file_in_a_new_process",
        "training/resume::a_plain_loop_resumes_exactly",
    ],
    "A rate changed during the run, or the place in a schedule, is forgotten": [
        "a_changed_rate_and_its_schedule_go_on_after_a_load",
    ],
    "Dropout and shuffling start afresh after a load": [
        "training/resume::any_stop_resumes_to_the_same_file_in_a_new_process",
    ],
    "The random state means something on one device only": [
        "gpu/card/two_devices::the_next_dropout_mask_survives_a_change_of_device",
    ],
    "A file is useless, or its error unclear, without its custom classes": [
        "persistence/portable::a_process_without_the_classes_runs_and_trains_the_model",
        "persistence/portable::without_portable_every_missing_type_is_listed",
        "persistence/commands::inspect_reads_only_the_header_and_needs_no_class",
    ],
    "A new release cannot read an old release's files": [
        "golden/golden::a_golden_file_loads_and_gives_its_outputs",
        "golden/golden::every_layer_type_has_a_golden_file_at_its_current_version",
    ],
    "A newer version or an unknown field is misread, or refused without saying where": [
        "persistence/kept_files::a_mistake_is_placed_and_explained",
    ],
    "A changed character or a cut file loads as another model": [
        "persistence/integrity::the_damaged_tensor_is_named_in_a_large_file",
        "persistence/integrity::flips_and_cuts_in_any_file",
    ],
    "A failed save destroys the previous file, or leaves litter": [
        "persistence/atomic::a_full_disk_leaves_the_old_model_and_no_stray_file",
    ],
    "A file from a GPU differs from the CPU's, or needs a GPU to load": [
        "gpu/card/cases::saving_leaves_the_model_on_the_card_and_names_no_device",
        "gpu/card/two_devices::a_checkpoint_from_the_card_is_rewritten_byte_for_byte_without_cupy",
    ],
    "Some layer cannot be saved from the GPU, or saving moves it off": [
        "gpu/card/cases::saving_leaves_the_model_on_the_card_and_names_no_device",
        "contract::every_layer_has_a_case",
    ],
    "Statistics or moments stay behind when the device changes": [
        "gpu/card/two_devices::weights_statistics_and_moments_all_follow_the_device",
    ],
    "An index one past the end is an error on one device and garbage on the other": [
        "gpu/card/two_devices::a_bad_index_from_the_host_raises_at_once_as_on_the_cpu",
    ],
    "The GPU drops bits of float32 products without being asked": [
        "gpu/card/kernels/products::multiplying_by_the_identity_is_exact",
        "gpu/card/kernels/products::tf32_is_used_when_asked_for",
    ],
    "Long float16 sums are accumulated in float16": [
        "the_mean_of_many_float16_rows_is_the_float64_one",
        "ops/sequence/norms::statistics_of_many_rows_do_not_drift",
        "gpu/card/sequence::statistics_of_5000_narrow_rows_do_not_drift",
    ],
    "Gradients of repeated ids depend on the order of the GPU's threads": [
        "gpu/card/two_devices::the_same_seed_gives_the_same_bits_whatever_the_order_of_threads",
    ],
    "Padding dilutes a mean, or wins a maximum": [
        "ops/vision/pooling::padding_is_not_counted_in_a_same_mean_and_never_wins_a_maximum",
    ],
    "The odd pixel of 'same' padding falls on either side": [
        "ops/vision/convolution::same_padding_puts_the_odd_pixel_on_the_stated_side",
    ],
    "GPU memory stays in use after its model has gone": [
        "gpu/card/memory::freeing_a_model_returns_the_pool_to_its_level",
        "gpu/card/memory::so_does_forgetting_it",
        "gpu/card/memory::so_does_moving_it_to_the_cpu",
    ],
    "Activations live until the cycle collector runs": [
        "activations_are_gone_after_a_step_and_after_a_prediction",
        "core/tape::activations_go_as_the_backward_pass_does",
        "core/tape::a_prediction_keeps_neither_input_nor_output",
    ],
}


@pytest.mark.parametrize("fault", SCENARIOS)
def test_the_tests_of_a_scenario_exist(fault):
    assert SCENARIOS[fault]
    for entry in SCENARIOS[fault]:
        file, _, name = entry.rpartition("::")
        path = TESTS / (file or "scenarios")
        module = ast.parse(path.with_name(f"test_{path.name}.py").read_text("utf-8"))
        assert f"test_{name}" in {getattr(node, "name", None) for node in module.body}, entry


def step(model, optimizer, x):
    optimizer.minimize(lambda: ops.mean(model(x) ** 2), model.parameters())


@pytest.mark.parametrize("quantize", [None, "float16", "bfloat16", "int8"])
@pytest.mark.parametrize("weights", ENCODINGS)
def test_a_tied_embedding_is_stored_once_and_trains_as_one(weights, quantize, tmp_path):
    table, path = L.Embedding(5, 3), tmp_path / "model.json"
    model = ml.Sequential([table, L.Linear(3, 5, use_bias=False, weight=table.weight)])
    model.save(path, weights, quantize, durable=False)
    shapes = [tensor["shape"] for tensor in json.loads(path.read_text())["tensors"]]
    assert shapes.count([5, 3]) == 1
    loaded = ml.load(path)
    before = loaded[0].weight.numpy().copy()
    step(loaded, ml.training.SGD(lr=0.1), [0, 4])
    assert loaded[0].weight is loaded[1].weight
    assert (loaded[1].weight.numpy() != before).all()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: (y,),
        lambda y: [y, -y],
        lambda y: {"b": y, "a": -y},
        lambda y: ({2: [y], 1: (y, -y)}, y),
    ],
)
def test_outputs_keep_their_containers(wrap):
    x = ml.Input(("batch", 4))
    assert repr(ml.from_json(ml.Graph(x, wrap(x)).to_json()).predict(X)) == repr(wrap(X))


def test_numpy_values_in_settings_are_restored_or_refused_by_name():
    array, number = ml.from_json(Holder([np.int16([[1, 2]]), np.int64(3)]).to_json()).value
    np.testing.assert_array_equal(array, np.int16([[1, 2]]), strict=True)
    assert repr(number) == "3"
    with pytest.raises(ml.SettingError, match=r"value: .*dtype\('float32'\)"):
        Holder(np.dtype("float32"))


@pytest.mark.parametrize("weights", ["base64", "numbers"])
def test_odd_weights_are_strict_json_and_keep_their_bits(weights):
    odd = np.float32([[np.nan, np.inf, -np.inf, -0.0]])
    text = L.Linear(4, 1, weight=odd).to_json(weights=weights)
    json.loads(text, parse_constant=pytest.fail)
    assert ml.from_json(text).weight.numpy().tobytes() == odd.tobytes()


def test_float32_moments_of_float16_weights_keep_their_bits(tmp_path):
    model, adam = L.Linear(4, 2), ml.training.Adam(lr=0.01)
    model.set_precision("float16", storage="float16")
    step(model, adam, X)
    ml.training.save(tmp_path / "run.json", model, adam)
    twin, twin_adam = ml.training.load(tmp_path / "run.json")
    assert twin.weight.dtype == "float16"
    for name in "exp_avg", "exp_avg_sq":
        saved, loaded = adam._slots.of(model.weight)[name], twin_adam._slots.of(twin.weight)[name]
        assert np.asarray(loaded).dtype == np.float32
        assert np.asarray(loaded).tobytes() == np.asarray(saved).tobytes()


def test_a_narrow_file_leaves_the_live_model_and_the_compute_type_alone(tmp_path):
    model = L.Linear(4, 2)
    before = model.weight.numpy().copy()
    model.save(tmp_path / "model.json", quantize="float16")
    np.testing.assert_array_equal(model.weight.numpy(), before, strict=True)
    loaded = ml.load(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.weight.numpy(), before.astype(np.float16))
    assert loaded.predict(X).dtype == np.float32


def test_a_changed_rate_and_its_schedule_go_on_after_a_load(tmp_path):
    model, sgd = L.Linear(4, 2), ml.training.SGD(0.1, schedule=ml.training.StepSchedule(2, 0.5))
    for _ in range(3):
        step(model, sgd, X)
    sgd.lr = 0.04
    ml.training.save(tmp_path / "run.json", model, sgd)
    model, sgd = ml.training.load(tmp_path / "run.json")
    for expected in 0.02, 0.01, 0.01, 0.005:
        assert sgd.current_lr == pytest.approx(expected)
        step(model, sgd, X)


def test_the_mean_of_many_float16_rows_is_the_float64_one():
    x = np.random.default_rng(0).normal(20, 1, (5000, 2)).astype(np.float16)
    exact = x.astype(np.float64)
    np.testing.assert_allclose(ops.mean(ml.Tensor(x), axis=0).numpy(), exact.mean(0), rtol=1e-3)
    np.testing.assert_allclose(ops.mean(ml.Tensor(x)).numpy(), exact.mean(), rtol=1e-3)


def test_activations_are_gone_after_a_step_and_after_a_prediction():
    seen = []

    class Witness(ml.Layer):
        def forward(self, x):
            x.numpy()  # reading values makes `predict` run this each time
            seen.append(weakref.ref(x._data))
            return x

    model = ml.Sequential([L.Linear(4, 4), L.Tanh(), Witness(), L.Linear(4, 1)])
    adam = ml.training.Adam()
    gc.disable()
    try:
        for run in lambda: step(model, adam, X), lambda: model.predict(X):
            seen.clear()
            run()
            assert [reference() for reference in seen] == [None]
    finally:
        gc.enable()
