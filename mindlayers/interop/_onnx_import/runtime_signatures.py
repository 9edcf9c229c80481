"""The inputs and attributes of the operators that ONNX Runtime's optimisers and quantisers write.

The onnx package does not know these. An attribute that is not listed here is refused.
"""

from typing import Any, NamedTuple

from onnx import AttributeProto

RUNTIME = "com.microsoft."


class Kind(NamedTuple):
    """The type of an attribute that has no default."""

    type: int
    is_required: bool = False


INT, INTS = Kind(AttributeProto.INT), Kind(AttributeProto.INTS)
FLOAT, FLOATS = Kind(AttributeProto.FLOAT), Kind(AttributeProto.FLOATS)
STRING, STRINGS = Kind(AttributeProto.STRING), Kind(AttributeProto.STRINGS)
NEEDED_INT, NEEDED_INTS = REQUIRED = Kind(INT.type, True), Kind(INTS.type, True)


class Signature(NamedTuple):
    # The names of the inputs. "?" marks one that is optional, "!" one that is a weight if it is
    # stored as floats, and "*" any number of them.
    inputs: str
    outputs: int
    attributes: dict[str, Any]  # the default of each, or else its `Kind`

    @property
    def weights(self) -> tuple[int, ...]:
        return tuple(i for i, name in enumerate(self.inputs.split()) if "!" in name)


def _takes(inputs: str, outputs: int = 1, /, **attributes: Any) -> Signature:
    return Signature(inputs, outputs, attributes)


_WINDOW = {"auto_pad": "NOTSET", "kernel_shape": INTS, "pads": INTS, "strides": INTS}
_PRODUCT = {"alpha": 1.0, "transA": 0, "transB": 0}
_HEADS = {
    "num_heads": NEEDED_INT,
    "scale": FLOAT,
    "unidirectional": 0,
    "mask_filter_value": -10000.0,
}
_PLAIN_CACHE = {"do_rotary": 0, "past_present_share_buffer": 0}
_ONE = "X X_scale X_zero_point? Y_scale Y_zero_point?"
_TWO = "A A_scale A_zero_point? B B_scale B_zero_point? C_scale C_zero_point?"

_OWN_DOMAIN = {
    "Attention": _takes(
        "input weights! bias!? mask_index? past? attention_bias?",
        2,
        **_HEADS,
        **_PLAIN_CACHE,
        qkv_hidden_sizes=INTS,
    ),
    "BiasGelu": _takes("A B!"),
    "DequantizeLinear": _takes("x x_scale x_zero_point?", axis=1),
    "DynamicQuantizeLSTM": _takes(
        "X W R B!? sequence_lens? initial_h? initial_c? P? W_scale W_zero_point R_scale "
        "R_zero_point",
        3,
        activations=STRINGS,
        direction="forward",
        hidden_size=INT,
        input_forget=0,
    ),
    "DynamicQuantizeMatMul": _takes("A B b_scale b_zero_point? bias!?"),
    "EmbedLayerNormalization": _takes(
        "input_ids segment_ids? word_embedding! position_embedding! segment_embedding!? gamma! "
        "beta! mask? position_ids?",
        3,
        epsilon=1e-12,
        mask_index_type=INT,
    ),
    "FastGelu": _takes("X bias!?"),
    "FusedConv": _takes(
        "X W! B!? Z?",
        **_WINDOW,
        dilations=INTS,
        group=1,
        activation=STRING,
        activation_params=FLOATS,
    ),
    "FusedGemm": _takes(
        "A B! C!?",
        **_PRODUCT,
        beta=1.0,
        activation=STRING,
        activation_alpha=FLOAT,
        activation_beta=FLOAT,
        activation_gamma=FLOAT,
    ),
    "FusedMatMul": _takes("A! B!", **_PRODUCT, transBatchA=0, transBatchB=0),
    "GatherBlockQuantized": _takes(
        "data indices scales zero_points?", bits=4, block_size=128, gather_axis=0, quantize_axis=1
    ),
    "Gelu": _takes("X"),
    "GroupQueryAttention": _takes(
        "query key? value? past_key? past_value? seqlens_k total_sequence_length cos_cache? "
        "sin_cache? position_ids? attention_bias? head_sink?",
        3,
        num_heads=NEEDED_INT,
        kv_num_heads=NEEDED_INT,
        scale=FLOAT,
        softcap=0.0,
        local_window_size=-1,
        do_rotary=0,
        rotary_interleaved=0,
        causal=1,
        qk_output=0,
        smooth_softmax=-1,
        sliding_window_cache=0,
        k_quant_type="NONE",
        v_quant_type="NONE",
        qk_norm_epsilon=FLOAT,
    ),
    "MatMulIntegerToFloat": _takes("A B a_scale b_scale a_zero_point? b_zero_point? bias!?"),
    "MatMulNBits": _takes(
        "A B scales zero_points? g_idx? bias!?",
        K=NEEDED_INT,
        N=NEEDED_INT,
        block_size=NEEDED_INT,
        bits=4,
        accuracy_level=0,
        weight_prepacked=0,
    ),
    "MultiHeadAttention": _takes(
        "query key value bias!? key_padding_mask? attention_bias? past_key? past_value?",
        3,
        **_HEADS,
    ),
    "QAttention": _takes(
        "input weight bias! input_scale weight_scale mask_index? input_zero_point? "
        "weight_zero_point? past?",
        2,
        **_HEADS,
        **_PLAIN_CACHE,
    ),
    "QEmbedLayerNormalization": _takes(
        "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta "
        "mask? word_scale position_scale segment_scale? gamma_scale beta_scale word_zero_point "
        "position_zero_point segment_zero_point? gamma_zero_point beta_zero_point",
        2,
        epsilon=1e-12,
    ),
    "QGemm": _takes(
        "A a_scale a_zero_point B b_scale b_zero_point C? y_scale? y_zero_point?", **_PRODUCT
    ),
    "QLinearAdd": _takes(_TWO),
    "QLinearAveragePool": _takes(
        _ONE,
        **_WINDOW | {"kernel_shape": NEEDED_INTS},
        ceil_mode=0,
        count_include_pad=0,
        channels_last=0,
    ),
    "QLinearConcat": _takes("Y_scale Y_zero_point inputs*", axis=NEEDED_INT),
    "QLinearGlobalAveragePool": _takes(_ONE, channels_last=0),
    "QLinearLeakyRelu": _takes(_ONE, alpha=0.01),
    "QLinearMul": _takes(_TWO),
    "QLinearSigmoid": _takes(_ONE),
    "QLinearSoftmax": _takes(_ONE, axis=-1, opset=NEEDED_INT),
    "QLinearWhere": _takes(
        "condition X x_scale x_zero_point Y y_scale y_zero_point z_scale z_zero_point"
    ),
    "QuantizeLinear": _takes("x y_scale y_zero_point?", axis=1),
    "QuickGelu": _takes("X", alpha=1.702),
    "RotaryEmbedding": _takes(
        "input position_ids cos_cache sin_cache",
        interleaved=0,
        is_packed_batching=0,
        num_heads=0,
        rotary_embedding_dim=0,
        scale=1.0,
    ),
    "SkipLayerNormalization": _takes("input skip! gamma! beta!? bias!?", 4, epsilon=1e-12),
    "SkipSimplifiedLayerNormalization": _takes("input skip! gamma! bias!?", 4, epsilon=1e-12),
}
SIGNATURES = {
    **{RUNTIME + name: signature for name, signature in _OWN_DOMAIN.items()},
    # ONNX Runtime writes this one in the standard domain.
    "SimplifiedLayerNormalization": _takes("X scale!", 2, axis=-1, epsilon=1e-5, stash_type=1),
}
