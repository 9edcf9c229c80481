"""What a model does with a stored tensor, which is the best sign of whether it was learned."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from mindlayers.interop._onnx_import.flow import MOVES, Flow
from mindlayers.interop._onnx_import.model import Known, Node
from mindlayers.interop._onnx_import.runtime_signatures import RUNTIME, SIGNATURES


class Role(Enum):
    FILTER = auto()  # the matrix of a product, the kernel of a convolution, or a table to look up
    BIAS = auto()  # added to such a product
    TABLE = auto()  # a matrix that is added, as positions are
    PART = auto()  # a norm's scale or shift, a layer scale, a token, a slope or a cell's weight
    STATISTIC = auto()  # subtracted from the data, or dividing it
    TERM = auto()  # any other factor or summand
    NUMBER = auto()  # an exponent, a limit, a fill value or the scale of attention
    SETTING = auto()  # an epsilon, or an input that has no gradient


class Use(NamedTuple):
    role: Role
    node: Node  # where the tensor, or what was computed from it, meets the data


_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_INTEGER_PRODUCTS = ("ConvInteger", "MatMulInteger")
_RUNTIME_PRODUCTS = [
    RUNTIME + name
    for name in ("DynamicQuantizeMatMul", "FusedMatMul", "MatMulIntegerToFloat", "MatMulNBits")
]
_PARTS = {
    **dict.fromkeys(
        (f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS")), (1, 2)
    ),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (1, 2, 3, 7)),
    "PRelu": (1,),
    "CausalConvWithState": (1, 2),
    "GroupedMatMul": (1,),
    **{name: signature.weights for name, signature in SIGNATURES.items()},
}
_AVERAGES = ("GlobalAveragePool", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare")
_TOWARDS_A_SPREAD = ("Add", "Clip", "Div", "Max", "Mul", "Pow", "Reciprocal", "Sqrt", "Sub")
_WITHOUT_GRADIENT = {
    "Ceil", "Cos", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Range",
    "Round", "Sin",
}  # fmt: skip
_LONGEST_NORM = 8


def uses_of(flow: Flow, name: str, known: Known) -> Iterator[Use]:
    """Follow a tensor through whatever is computed from stored tensors alone."""
    pending, seen = [(name, False)], set()
    while pending:
        name, is_computed = pending.pop()
        for node, position in flow.reads[name]:
            if (node, position) in seen or node.operator in ("Shape", "Size"):
                continue
            seen.add((node, position))
            meets_data = not flow.data.isdisjoint(node.inputs)
            if _only_moves(flow, node, position, known):
                pending += [(output, is_computed) for output in node.outputs if output]
                continue
            role = _role(flow, node, position, known)
            if not meets_data and role is not Role.SETTING and not _is_layer(role, position, known):
                pending += [(output, True) for output in node.outputs if output]
            elif is_computed and known.ndim < 2 and role is not Role.SETTING:
                yield Use(Role.TERM, node)
            else:
                yield Use(role, node)


def _only_moves(flow: Flow, node: Node, position: int, known: Known) -> bool:
    if node.operator == "Concat":
        return flow.data.isdisjoint(node.inputs)
    return position == 0 and (
        node.operator in MOVES or (node.operator == "Gather" and known.ndim != 2)
    )


def _is_layer(role: Role, position: int, known: Known) -> bool:
    """Whether the tensor is a layer's own, even if that is applied only to other stored values."""
    return role in (Role.BIAS, Role.PART) or (role is Role.FILTER and known.ndim > 1)


def _role(flow: Flow, node: Node, position: int, known: Known) -> Role:
    operator, is_single = node.operator, known.array.size == 1
    if operator in _PRODUCTS:
        if position == 2 and operator != "Einsum":
            return Role.BIAS
        is_applied = position == 1 or not flow.data.isdisjoint(node.inputs)
        return Role.FILTER if is_applied else Role.TERM
    if operator == "Gather":
        return Role.FILTER
    if position in _PARTS.get(operator, ()) or (operator == "Concat" and not is_single):
        return Role.PART
    if operator in ("Add", "Div", "Mul", "Sub", "Sum") and len(node.inputs) == 2:
        return _in_arithmetic(flow, node, position, known)
    if operator in ("Max", "Clip") and _guards(flow, node):
        return Role.SETTING
    if operator in ("Clip", "Max", "Min", "Pow", "Where"):
        return Role.NUMBER if is_single else Role.TERM
    is_state = operator in ("GRU", "LSTM", "RNN", "Attention", "Loop", "Scan")
    is_operand = position == 0 and operator not in _WITHOUT_GRADIENT
    return Role.TERM if is_state or is_operand or operator in ("Concat", "Sum") else Role.SETTING


def _in_arithmetic(flow: Flow, node: Node, position: int, known: Known) -> Role:
    other = node.inputs[1 - position]
    axes = sum(size > 1 for size in known.shape)
    if node.operator in ("Add", "Sum"):
        if axes < 2 and _lacks_bias(flow, other) and (known.ndim or not _guards(flow, node)):
            return Role.BIAS
        if not axes:
            return Role.SETTING if _guards(flow, node) else Role.TERM
        is_table = axes > 1 or flow.maker(node.inputs[position], "Concat")
        return Role.PART if _is_normalised(flow, other) else Role.TABLE if is_table else Role.TERM
    if flow.maker(other, "DynamicQuantizeLinear", *_INTEGER_PRODUCTS):
        return Role.SETTING
    if not axes and node.operator != "Sub" and _scales_attention(flow, node, other):
        return Role.NUMBER
    if node.operator != "Mul":
        return Role.STATISTIC if position else Role.TERM
    is_scale = axes and (_is_normalised(flow, other) or _scales_a_branch(flow, node, other))
    return Role.PART if is_scale or (known.ndim and _is_negative_side(flow, other)) else Role.TERM


def _next_nodes(flow: Flow, node: Node) -> Iterator[tuple[Node, int]]:
    """The nodes that compute with a node's result."""
    pending, seen = [node], set()
    while pending:
        for read in flow.reads[pending.pop().outputs[0]]:
            if read.node.operator not in MOVES:
                yield read
            elif read.node not in seen and read.node.outputs:
                seen.add(read.node)
                pending.append(read.node)


def gives_angles(flow: Flow, node: Node) -> bool:
    """Whether only sines and cosines read a node's result, as in a rotary embedding."""
    after = [reader for reader, _ in _next_nodes(flow, node)]
    return bool(after) and all(
        reader.operator in ("Cos", "Sin")
        or (reader.operator == "Concat" and gives_angles(flow, reader))
        for reader in after
    )


def _guards(flow: Flow, node: Node) -> bool:
    """Whether a node keeps a root, a logarithm or a divisor away from zero."""
    return any(
        after.operator in ("Log", "Pow", "Reciprocal", "Sqrt")
        or (after.operator, position) == ("Div", 1)
        for after, position in _next_nodes(flow, node)
    )


def _layer_before(flow: Flow, name: str) -> Node | None:
    product = flow.maker(name, *_PRODUCTS)
    return product if product and not flow.data.issuperset(product.inputs[:2]) else None


def _lacks_bias(flow: Flow, name: str) -> bool:
    if flow.maker(name, *_RUNTIME_PRODUCTS):
        return True
    if scaled := flow.maker(name, "Mul"):
        return any(flow.maker(factor, *_INTEGER_PRODUCTS) for factor in scaled.inputs)
    product = _layer_before(flow, name)
    return product is not None and not product.input(2)


def _scales_attention(flow: Flow, node: Node, other: str) -> bool:
    around = [flow.maker(other, "MatMul", "Einsum"), *(n for n, _ in _next_nodes(flow, node))]
    return any(n and n.operator in _PRODUCTS and flow.data.issuperset(n.inputs) for n in around)


def _scales_a_branch(flow: Flow, node: Node, other: str) -> bool:
    """Whether a node scales a layer's output just before that joins the residual stream."""
    biased = flow.maker(other, "Add")
    return any(
        _layer_before(flow, name) for name in (biased.inputs if biased else [other])
    ) and any(
        after.operator == "Add" and flow.data.issuperset(after.inputs)
        for after, _ in _next_nodes(flow, node)
    )


def _is_negative_side(flow: Flow, name: str) -> bool:
    """Whether a value is the `relu(-x)` of a PReLU, as Keras spells that."""
    rectifier = flow.maker(name, "Relu")
    return bool(rectifier and flow.maker(rectifier.input(0), "Neg"))


def _is_normalised(flow: Flow, name: str, depth: int = 3) -> bool:
    """Whether a value has been divided by its own spread, and at most scaled since."""
    if flow.maker(name, "InstanceNormalization") or _is_spread(flow, name):
        return True
    scaled = flow.maker(name, "Div", "Mul") if depth else None
    return bool(scaled and any(_is_normalised(flow, x, depth - 1) for x in scaled.inputs))


def _is_spread(flow: Flow, name: str) -> bool:
    """Whether a value is the root of an average, or its reciprocal."""
    has_root = False
    for _ in range(_LONGEST_NORM):
        if average := flow.maker(name, *_AVERAGES):
            return has_root or average.operator == "ReduceL2"
        if not (node := flow.maker(name, *_TOWARDS_A_SPREAD)):
            break
        has_root |= node.operator in ("Pow", "Sqrt")
        name = next((source for source in node.inputs if source in flow.data), "")
    return False
