"""Runs a Keras model and records what it does. It needs Keras on PyTorch or TensorFlow.

python -m tests.interop.keras_import.recording keras|tf_keras FOLDER [MODEL...]
"""

import importlib
import sys
import warnings
from pathlib import Path

import numpy as np

from tests.interop.keras_import.models import MODELS, is_3

RATE = 0.05  # of one step of gradient descent
DRAWS = 4000
# Each network has a small input, which it accepts because its weights are random.
APPLICATIONS = {
    "ResNet50": 64,
    "MobileNetV2": 64,
    "MobileNetV3Small": 64,
    "EfficientNetB0": 64,
    "DenseNet121": 64,
    "Xception": 71,
    "InceptionV3": 75,
}


def flat(value):
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    is_nested = isinstance(value, list | tuple)
    return [leaf for item in value for leaf in flat(item)] if is_nested else [value]


def probe(shape):
    """What an output is multiplied by before the sum that stands for a loss."""
    count = int(np.prod(shape))
    return (np.cos(np.arange(count) * 1.7) / count**0.5).astype("float32").reshape(shape)


def example_inputs(model, rng, batch=4):
    """Floats, or ids whose zeros come first, last, in between or not at all."""
    arrays = []
    for x in model.inputs:
        shape = (batch, *(size or 7 - axis for axis, size in enumerate(x.shape[1:])))
        if "int" in str(x.dtype) or x.name == "ids":
            ids = rng.integers(1, 5, shape)
            ids[0, :2] = ids[1, -2:] = ids[2, 1::2] = 0
            arrays.append(ids.astype(getattr(x.dtype, "name", x.dtype)))
        else:
            arrays.append(rng.normal(size=shape).astype(getattr(x.dtype, "name", x.dtype)))
    return arrays


def as_array(x):
    return np.array(x.detach().numpy() if hasattr(x, "detach") else x)


def run(model, inputs, training=False):
    is_dict = isinstance(getattr(model, "input", None), dict)
    given = dict(zip(sorted(model.input), inputs)) if is_dict else inputs
    return flat(model(given if is_dict or len(inputs) > 1 else inputs[0], training=training))


def gradients(keras, model, arrays, training):
    """The outputs, and the gradients of the float inputs and of the trainable weights."""
    weights = [w.value if is_3(keras) else w for w in model.trainable_weights]
    if keras.backend.backend() == "torch":
        import torch

        inputs = [torch.tensor(a, requires_grad=a.dtype.kind == "f") for a in arrays]
        sources = [x for x in inputs if x.requires_grad] + weights
        outputs = run(model, inputs, training)
        loss = sum((y * torch.tensor(probe(y.shape))).sum() for y in outputs)
        found = torch.autograd.grad(loss, sources, allow_unused=True) if sources else []
    else:
        import tensorflow as tf

        inputs = list(map(tf.constant, arrays))
        sources = [x for x in inputs if x.dtype.is_floating] + weights
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = run(model, inputs, training)
            loss = sum(tf.reduce_sum(y * probe(y.shape)) for y in outputs)
        found = [g if g is None else tf.convert_to_tensor(g) for g in tape.gradient(loss, sources)]
    found = [
        np.zeros(x.shape, "float32") if g is None else as_array(g) for x, g in zip(sources, found)
    ]
    cut = len(found) - len(weights)
    return list(map(as_array, outputs)), found[:cut], found[cut:]


def shake(model, rng):
    """Move the weights off their first values, whose zeros and ones would hide a mistake."""
    for weight in model.weights:
        if "float" in str(weight.dtype) and weight.name.split(":")[0] not in ("mean", "variance"):
            weight.assign(weight.numpy() + rng.uniform(-0.3, 0.3, weight.shape).astype("float32"))


def record(keras, model, paths, is_random=False):
    """Save the model, and give what it computes before and after one step of training."""
    inputs = example_inputs(model, np.random.default_rng(0))
    for path in paths:
        model.save(str(path))
    found = {"input": inputs, "output": list(map(as_array, run(model, inputs)))}
    outputs, found["input_gradient"], of_weights = gradients(keras, model, inputs, not is_random)
    found["weight_gradient"] = [np.sort(np.concatenate([[], *(g.ravel() for g in of_weights)]))]
    if is_random:
        draws = run(model, [np.repeat(x[:1], DRAWS, 0) for x in inputs], training=True)
        found["mean"] = [as_array(y).mean(0) for y in draws]
        found["deviation"] = [as_array(y).std(0) for y in draws]
    else:
        found["training_output"] = outputs
    for weight, gradient in zip(model.trainable_weights, of_weights):
        weight.assign(weight.numpy() - RATE * gradient)
    found["later_output"] = list(map(as_array, run(model, inputs)))
    return {f"{key}.{i}": array for key, arrays in found.items() for i, array in enumerate(arrays)}


def suffixes(name, release):
    """Keras 3 cannot write its augmenting layers to an `.h5` file."""
    return [".keras"] if (name, release) == ("augmentation", 3) else [".keras", ".h5"]


def record_small(keras, name, folder):
    keras.utils.set_random_seed(0)
    model = MODELS[name](keras, keras.layers)
    shake(model, np.random.default_rng(1))
    paths = [folder / f"{name}{suffix}" for suffix in suffixes(name, 3 if is_3(keras) else 2)]
    return record(keras, model, paths, MODELS[name].is_random)


def record_application(keras, name, folder):
    """These are float64, as in float32 rounding moves values across the corners of deep ReLUs."""
    keras.utils.set_random_seed(0)
    keras.backend.set_floatx("float64")
    keras.mixed_precision.set_global_policy("float64")
    size = APPLICATIONS[name]
    settings = {"weights": None, "classes": 10, "classifier_activation": None}
    model = getattr(keras.applications, name)(input_shape=(size, size, 3), **settings)
    # With the first running statistics, signals fade and every output is nearly zero.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    run(model, example_inputs(model, np.random.default_rng(2), 8), training=True)
    paths = folder / f"{name}.keras", folder / f"{name}.h5"
    inputs = example_inputs(model, np.random.default_rng(0))
    for path in paths:
        model.save(str(path))
    outputs, of_inputs, of_weights = gradients(keras, model, inputs, training=False)
    return {
        "input.0": inputs[0],
        "output.0": outputs[0],
        "input_gradient.0": of_inputs[0],
        "weight_gradient.0": np.sort(np.concatenate([g.ravel() for g in of_weights])),
    }


def main(package, folder, *names):
    warnings.simplefilter("ignore")
    keras, folder = importlib.import_module(package), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name in sorted(names, key=lambda name: name in APPLICATIONS):
        make = record_small if name in MODELS else record_application
        np.savez_compressed(folder / f"{name}.npz", **make(keras, name, folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
