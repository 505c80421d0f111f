"""Our kernels behind torch's own spellings."""

from reduce_runtime._override.handle import Override, override

__all__ = ["Override", "override"]
