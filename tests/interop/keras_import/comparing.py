"""Holds an imported model against what `recording.py` saw Keras do."""

import numpy as np

import mindlayers as ml
from tests.interop.keras_import.recording import DRAWS, RATE, flat, probe


def listed(record, key):
    count = sum(name.startswith(f"{key}.") for name in record)
    return [record[f"{key}.{i}"] for i in range(count)]


def largest_error(found, record, key):
    """The largest difference from the recorded arrays, as a share of each one's largest value."""
    errors = [0.0]
    for i, (ours, theirs) in enumerate(zip(flat(found), listed(record, key), strict=True)):
        ours = ours.numpy() if isinstance(ours, ml.Tensor) else ours
        assert ours.shape == theirs.shape, f"{key} {i}"
        if theirs.size:
            errors.append(np.abs(ours - theirs).max() / max(np.abs(theirs).max(), 1e-3))
    return np.max(errors), int(np.argmax(errors)) - 1


def compare(model, record, tolerance=1e-4):
    """Check the outputs, the gradients and a step of training. Gives each largest error."""
    errors = {}

    def check(found, key):
        errors[key], position = largest_error(found, record, key)
        assert errors[key] < tolerance, f"{key} {position} differs by {errors[key]:.2g}"

    arrays = listed(record, "input")
    check(model.predict(*arrays), "output")
    inputs = list(map(ml.Tensor, arrays))
    floats = [x for x in inputs if x.dtype.startswith("float")]
    weights = [weight for weight in model.parameters() if weight.trainable]
    trains = "training_output.0" in record
    with ml.Tape(training=trains) as tape:
        for x in floats:
            tape.watch(x)
        outputs = flat(model(*inputs))
        loss = sum((y * probe(y.shape)).sum() for y in outputs)
    check(outputs, "training_output" if trains else "output")
    found = tape.gradients(loss, floats + weights)
    check([found[x] for x in floats], "input_gradient")
    # Sorting makes the weights' layouts irrelevant. The later outputs show a misplaced gradient.
    everything = np.concatenate([[], *(found[weight].numpy().ravel() for weight in weights)])
    check([np.sort(everything)], "weight_gradient")
    if "mean.0" in record:
        check_noise(model, arrays, record)
    if "later_output.0" in record:
        for weight in weights:
            weight.assign(weight.numpy() - RATE * found[weight].numpy())
        check(model.predict(*arrays), "later_output")
    return errors


def check_noise(model, arrays, record):
    """Many draws for one sample have Keras's mean and deviation, within their sampling error."""
    with ml.Tape(training=True):
        draws = flat(model(*(np.repeat(x[:1], DRAWS, 0) for x in arrays)))
    for i, y in enumerate(draws):
        mean, deviation = record[f"mean.{i}"], record[f"deviation.{i}"]
        allowed = 7 * deviation.max() / DRAWS**0.5 + 1e-4
        assert np.abs(y.numpy().std(0) - deviation).max() < allowed, f"the spread of output {i}"
        if deviation.max() > 1e-3:  # Keras 2 draws its contrast once for the whole batch.
            assert np.abs(y.numpy().mean(0) - mean).max() < allowed, f"the mean of output {i}"
