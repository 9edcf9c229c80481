"""Ways for tests to see the plans that `predict` has made."""

import mindlayers as ml


def plans_of(model):
    return model._cache["plans"].plans


def latest(model):
    return plans_of(model)[-1]


def function_layer(function):
    return type("Function", (ml.Layer,), {"forward": lambda self, *inputs: function(*inputs)})()
