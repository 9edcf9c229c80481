"""The element types for which ONNX Runtime has kernels, which are fewer than ONNX allows."""

_SINGLE = {"float16", "float32"}
_FLOATS = {*_SINGLE, "float64"}
_COMMON = {*_FLOATS, "int32", "int64"}

# Operators that are not listed take every type that a rule gives them.
_TYPES = {
    operator: types
    for operators, types in [
        ("Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan Erf", _SINGLE),
        ("Elu Gelu HardSigmoid HardSwish LeakyRelu Mish PRelu Selu Softplus", _SINGLE),
        ("AveragePool Conv ConvTranspose GRU LSTM RNN Resize", _SINGLE),
        ("MaxPool", {*_FLOATS, "int8", "uint8"}),
        ("ArgMax ArgMin CumSum Einsum Neg TopK Pow Trilu Where", _COMMON),
        ("ReduceMax ReduceMin ReduceProd ReduceSum ScatterElements", _COMMON),
        ("Clip MatMul Max Min Pad Tile", {*_COMMON, "uint32", "uint64"}),
    ]
    for operator in operators.split()
}
# The inputs that hold data, where others may be of the same type by chance.
DATA_INPUTS = {"Where": (1, 2), "Resize": (0,), "LSTM": (0, 1, 2, 3, 5, 6, 7)}


def stand_in(operator: str, dtype: str) -> str:
    """The type in which `operator` computes values of `dtype`: that one, if there is a kernel."""
    types = _TYPES.get(operator)
    if types is None or dtype in types:
        return dtype
    small = dtype in ("bool", "int8", "int16", "uint8", "uint16")
    choices = ("int32",) if small else () if dtype == "float64" else ("int64", "float64")
    return next((choice for choice in choices if choice in types), "float32")
