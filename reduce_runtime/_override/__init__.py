"""Our kernels behind torch's own spellings."""

from reduce_runtime._override.handle import Override, override
from reduce_runtime._override.random.rows import seed_rows

__all__ = ["Override", "override", "seed_rows"]
