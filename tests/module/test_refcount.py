import gc
import random
import weakref

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L


def test_holds_are_counted_and_the_last_frees():
    layer = L.Linear(2, 2)
    assert layer.ref_count == 1 and layer.add_ref().ref_count == 2
    layer.free_ref()
    assert layer.predict(np.ones(2)).shape == (2,)
    layer.free_ref()
    assert layer.ref_count == layer.weight.ref_count == 0


@pytest.mark.parametrize(
    "use",
    [
        lambda layer: layer(np.ones(2)),
        lambda layer: layer.predict(np.ones(2)),
        lambda layer: layer.to_json(),
        lambda layer: layer.parameters(),
        lambda layer: layer.add_ref(),
        lambda layer: layer.summary(),
        lambda layer: layer.set_precision("float64"),
        lambda layer: layer.compatibility_layer(),
        lambda layer: layer.weight.numpy(),
        lambda layer: layer.weight.assign(np.ones((2, 2))),
        lambda layer: layer.weight * 2,
        lambda layer: ml.Sequential([layer]),
        lambda layer: L.Linear(2, 2, weight=layer.weight),
    ],
)
def test_later_use_names_the_line_that_freed(use):
    with L.Linear(2, 2) as layer:
        layer.predict(np.ones(2))
    with pytest.raises(ml.FreedError, match=r"freed at .*test_refcount\.py:\d+"):
        use(layer)


def test_release_cascades_and_spares_what_is_shared_or_held():
    shared, held, own = L.Linear(2, 2), L.Linear(2, 2).add_ref(), L.Linear(2, 2)
    tied = L.Linear(2, 2, weight=own.weight)
    model, other = ml.Sequential([shared, ml.Sequential([held, own])]), ml.Sequential([shared])
    assert [part.ref_count for part in (shared, held, own, own.weight)] == [2, 2, 1, 2]
    model.free_ref()
    assert [part.ref_count for part in (shared, held, own, own.bias, tied.weight)] == [
        1,
        1,
        0,
        0,
        1,
    ]
    held.free_ref()
    other.free_ref()
    assert shared.ref_count == held.ref_count == 0


def test_a_surplus_free_cannot_take_what_an_owner_needs():
    model = ml.Sequential([L.Linear(2, 2)])
    for _ in range(3):
        model[0].free_ref()
        model[0].weight.free_ref()
    assert model.predict(np.ones(2)).shape == (2,)


def test_collecting_a_container_leaves_its_child_usable():
    layer = ml.Sequential([L.Linear(2, 2)])[0]
    gc.collect()
    assert layer.ref_count == 1 and layer.predict(np.ones(2)).shape == (2,)


@pytest.mark.parametrize("explicit", [True, False])
def test_memory_goes_at_once_with_plans_and_optimiser_state(explicit):
    gc.disable()
    try:
        model, adam = ml.Sequential([L.Linear(4, 4), L.ReLU()]), ml.training.Adam()
        with ml.Tape() as tape:
            loss = ml.ops.sum(model(np.ones((2, 4))))
        adam.step(tape.gradients(loss, model.parameters()))
        model.predict(np.ones((2, 4)))
        array = weakref.ref(model[0].weight._data)
        if explicit:
            model.free_ref()
        else:
            del model
        assert array() is None
    finally:
        gc.enable()


def test_the_leak_report_lists_survivors_with_bytes_and_sites():
    with ml.track_leaks() as report:
        L.Linear(9, 9)
        with L.Linear(8, 8) as freed:
            pass
        kept = L.Linear(2, 3, name="kept")
    assert freed.ref_count == 0 and kept.ref_count == 1
    assert len(report) == 3 and report.bytes == 36
    assert "Linear 'kept'" in repr(report) and "test_refcount.py" in repr(report)


def test_no_history_of_ownership_leaves_a_live_layer_with_freed_weights():
    generator = random.Random(0)
    for _ in range(150):
        pool = [L.Linear(1, 1)]
        for _ in range(20):
            live = [layer for layer in pool if layer.ref_count] or [L.Linear(1, 1)]
            layer = generator.choice(live)
            match generator.randrange(5):
                case 0:
                    pool.append(ml.Sequential(generator.choices(live, k=2)))
                case 1:
                    pool.append(L.Linear(1, 1, weight=layer.parameters()[0]))
                case 2:
                    layer.add_ref()
                case 3:
                    generator.choice([layer, *layer.parameters()]).free_ref()
                case 4:
                    pool = [other for other in pool if other is not layer]
            for layer in pool:
                assert not layer.ref_count or all(p.ref_count for p in layer.parameters())
