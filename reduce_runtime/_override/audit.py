"""The operators whose bits depend on an order of additions that is not ours."""

from __future__ import annotations

import re

#: Searched in an operator's name. The first kind that matches names it.
_KINDS = {
    "attention": r"attention|transformer_encoder",
    "convolution": r"convolution|conv(\dd|_tbc|_transpose|_depthwise|_dilated)",
    "matmul": r"m[mv](_|$)|matmul|linear_combination|_trilinear$|"
    r"^(mkldnn_)?linear|rnn|lstm|gru",
    "softmax": r"softmax",
    "fused norm": r"(batch|layer|group|rms|weight)_norm|renorm|powsum",
    "cumsum": r"cumsum|cumprod",
    "scatter": r"^scatter|^index_(add|reduce)|^_index_put_impl_$|^put_?$|embedding_(bag|dense)|"
    r"segment_reduce|bincount|histogram|(unfold|pad\dd)_backward|col2im|^_coalesce$",
    "pooling": r"avg_pool|max_pool.*backward|upsample_(?!nearest(_exact)?\dd$)|grid_sampler",
    "distance": r"cdist|pdist|euclidean_dist",
    "loss": r"ctc_loss|^multi(label)?_margin_loss_backward",
    "linear algebra": r"^_?linalg_(?!cross|check|vec)|cholesky|solve|geqrf|ormqr|^_fft_",
    "collective": r"^(all_?)?reduce(_|$)|^_reduce_scatter",
}


def kind_of(name: str) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), None)
