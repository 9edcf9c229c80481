"""Recognising the integer products that quantisers spell out with several operators."""

from collections.abc import Iterator

from mindlayers.interop._onnx_import.call import Call
from mindlayers.interop._onnx_import.matching import both_ways
from mindlayers.interop._onnx_import.model import Known
from mindlayers.interop._onnx_import.operators.quantization import SCALED_PRODUCT


def scaled_product(call: Call) -> Iterator[Call]:
    """An integer product that is turned into floats, and multiplied by the scales of its sides."""
    for first, second in both_ways(call.inputs):
        floats, scales = call.source(first, "Cast"), call.source(second, "Mul")
        product = floats and call.source(floats.input(0), "MatMulInteger")
        if product and scales and product.is_read_once():
            a, b, *zeros = map(product.input, range(4))
            for pair in both_ways(scales.inputs):
                if not any(isinstance(scale, Known) and scale.is_weight for scale in pair):
                    yield call.made_up(SCALED_PRODUCT, a, b, *pair, *zeros)


def biased_product(call: Call) -> Iterator[Call]:
    """Such a product, and then a bias."""
    for first, bias in both_ways(call.inputs):
        product = call.source(first, SCALED_PRODUCT)
        if product and not product.has(6) and product.is_read_once() and isinstance(bias, Known):
            yield call.made_up(SCALED_PRODUCT, *map(product.input, range(6)), bias)
