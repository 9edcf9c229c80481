"""The ops that passes look for."""

import mindlayers.ops  # noqa: F401 (importing it declares the ops)
from mindlayers._core.op import OPS

ADD = OPS["add"]
ASTYPE = OPS["astype"]
BATCH_NORM = OPS["batch_norm"]
CONV = OPS["conv"]
HARDTANH = OPS["hardtanh"]
LINEAR = OPS["linear"]
LSTM = OPS["lstm"]
MATMUL = OPS["matmul"]
MULTIPLY = OPS["multiply"]
RELU = OPS["relu"]
SLICE = OPS["slice"]
SPLIT = OPS["split"]
TRANSPOSE = OPS["transpose"]
