"""MUSA kernels: their source, the lowering of the scalar algebra, and a host emulator."""
