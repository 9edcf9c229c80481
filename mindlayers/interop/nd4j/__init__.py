"""Read and write the arrays of ND4J, as NumPy arrays."""

from mindlayers.interop.nd4j._read import read, read_all
from mindlayers.interop.nd4j._write import write

__all__ = ["read", "read_all", "write"]
