"""MUSA kernels: their source, and the lowering of the scalar algebra."""
