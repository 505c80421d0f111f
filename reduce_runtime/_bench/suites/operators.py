"""Every operator that the override serves, each on an ordinary input, beside stock torch's.

The operators come from the table of routes, and their arguments from their schemas. `_arguments`
has only what a schema does not tell. The collectives have a suite of their own.
"""

# ruff: noqa: C408
from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import reduce_runtime as rr
from reduce_runtime._bench.case import Case, close_to_peer, distributed_alike
from reduce_runtime._bench.measure import Bench
from reduce_runtime._bench.schemas import USUAL_SHAPES, Call, Input, overloads
from reduce_runtime._bench.suite import at_most, suite
from reduce_runtime._catalogue import MAIN
from reduce_runtime._override.audit.ledger import GROUPS
from reduce_runtime._override.routes import find, routes_of

_Table = list[tuple[str, dict[str, Any]]]

#: The most time that each family may take, in times torch's.
_TARGETS = {"fused optimizers": 1.5, "bags, sparse products and 3-d convolution": 3}
_TARGETS |= {"factorisations of 512 x 512": 50, "the rest": 10}
_FUSED, _PRODUCTS, _FACTORISATIONS, _REST = _TARGETS
_IMAGES, _VOLUME = USUAL_SHAPES[2], USUAL_SHAPES[3]
_SQUARE, _POINTS, _HEADS = (512, 512), (800, 128), (4, 8, 256, 64)


def _below(bound: int, *shape: int, least: int = 0) -> Input:
    return Input(lambda x: (x * 1e7).long() % (bound - least) + least, shape or None)


def _steps(count: int, step: int = 1) -> Input:
    return Input(lambda x: torch.arange(count, device=x.device) * step, (count,))


def _definite(x: Tensor) -> Tensor:
    return x @ x.mT / x.shape[-1] + torch.eye(x.shape[-1], device=x.device)


def _graph(layout: torch.layout, nodes: int = 20_000, coalesced: bool = True) -> Input:
    """With 10 edges for each node."""

    def make(x: Tensor) -> Tensor:
        edges = torch.randint(nodes, (2, len(x)), device=x.device)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")
            links = torch.sparse_coo_tensor(edges, x, (nodes, nodes))
            return links.coalesce().to_sparse(layout=layout) if coalesced else links

    return Input(make, (10 * nodes,))


def _small(*shape: int) -> Input:
    return Input(lambda x: x / shape[-1] ** 0.5, shape)


def _places(pool: Callable[..., Any], shape: tuple[int, ...]) -> Input:
    return Input(lambda x: pool(x, 2, return_indices=True)[1], shape)


_UNIT, _POSITIVE = Input(lambda x: (x / 2).sigmoid()), Input(lambda x: x.abs() + 1.5)
_WHOLE, _COMPLEX = Input(lambda x: (x * 8).round()), Input(lambda x: torch.complex(x, x.flip(-1)))
_LOGS, _OWN = Input(lambda x: x.log_softmax(-1)), Input(torch.clone)

#: For required arguments that are not tensors, by their names.
_USUAL: dict[str, Any] = {
    **dict.fromkeys(["align_corners", "half_to_float", "transposed", "upper"], False),
    **dict.fromkeys(["benchmark", "deterministic", "cudnn_enabled", "allow_tf32"], False),
    **dict.fromkeys(["has_biases", "bidirectional"], False),
    **dict.fromkeys(["train", "training", "forward", "onesided"], True),
    **dict.fromkeys(["interpolation_mode", "padding_mode", "normalization", "dropout"], 0),
    **dict.fromkeys(["output_padding", "value"], 0),
    **dict.fromkeys(["reduction", "stride", "dilation", "groups", "num_layers"], 1),
    **dict.fromkeys(["p", "momentum", "threshold"], 0.1),
    **dict.fromkeys(["steps", "window_length", "n"], 1 << 18),
    **{"dim": -1, "eps": 1e-5, "kernel_size": 2, "padding": 1, "k": 50, "ignore_index": -100},
}


def _arguments() -> _Table:
    """Patterns of operators' names, with arguments by name. Each match is a case.

    `like` is the shape of the tensors that are not named, and `each` makes them. `label` adds to
    the name of a variant, which has no backward pass unless `backward` says so. `family` chooses
    the target.
    """
    table: _Table = []

    def row(pattern: str, common: Any = (), /, **given: Any) -> None:
        table.append((pattern, dict(common, **given)))

    # Maps, with inputs in their domains.
    row("log(|2|10|1p|it)|r?sqrt|a(sin|cos|tanh)|erfinv|special_(ndtri|entr)", each=_UNIT)
    row("binary_cross_entropy(_with_logits)?|bernoulli.Tensor", each=_UNIT)
    row("acosh|(l|di|poly)gamma|special_(zeta|xlog1py)|xlogy|pow", each=_POSITIVE, n=1)
    row("mvlgamma", each=_POSITIVE, p=3)
    row("(mse|huber|smooth_l1)_loss")
    row("(mse|huber|smooth_l1)_loss", reduction=0, label="unreduced")
    row("add|r?sub", alpha=0.3)
    row("clamp", min=Input(), max=_POSITIVE)
    row("round", decimals=2)
    row("div", rounding_mode="floor", label="floor")
    row("ldexp", other=_below(9))
    row("arange", start=0, end=1 << 15, step=0.1)
    row("l(in|og)space", start=-3, end=3)
    row("abs|angle|sgn|reciprocal|exp|log|sqrt|mul|div", each=_COMPLEX, label="complex")
    row("exp|tanh|mul|div|angle")
    row(
        "_amp_foreach.*",
        self=[Input(torch.clone, _SQUARE)] * 4,
        each=Input(torch.ones_like),
        like=(1,),
    )
    scaler = dict(scale_growth_factor=2, scale_backoff_factor=0.5, growth_interval=100, like=(1,))
    row(
        "_amp_update_scale_",
        scaler,
        each=Input(torch.zeros_like),
        growth_tracker=_below(1, 1).then(Tensor.int),
    )

    # Draws.
    row("poisson|_standard_gamma|_sample_dirichlet|normal.Tensor_Tensor", each=_POSITIVE)
    row("normal.Tensor_float", std=2.0)
    row("normal.float_Tensor", mean=2.0, each=_POSITIVE)
    row("normal.default|bernoulli.float|rrelu_with_noise", each=_OWN, training=True)
    row("bernoulli.default", each=_UNIT)
    row("_standard_gamma_grad", each=_POSITIVE)
    row("_dirichlet_grad", x=_UNIT, alpha=_POSITIVE, total=Input(lambda x: x.abs() + 8))
    row("binomial", count=Input(lambda x: (x * 30).abs().round()), prob=_UNIT)
    row("multinomial", each=_UNIT, num_samples=1)
    row("multinomial", each=_UNIT, num_samples=64, replacement=True, label="replaced")
    row("native_dropout", train=True)
    row("random", to=1000)

    # Reductions, scans and order.
    row("a(min|max|minmax|rgmin|rgmax|ny|ll)|min|max|(nan)?(sum|mean|median)", dim=-1)
    row("(var|std)(_mean)?|count_nonzero|linalg_vector_norm|norm", dim=-1, p=2)
    row("(cum)?prod", dim=-1, each=Input(lambda x: 1 + x / 64))
    row("v?dot", like=(1 << 19,))
    row("_foreach_(norm|max).*", self=[(256, 256)] * 16)
    row("mode|_unique2?|unique_consecutive", each=_WHOLE, return_counts=True)
    row("unique_dim.*", each=_below(3), like=(1 << 15, 8), dim=0)
    row("histc|histogram", bins=100)
    row("_histogramdd_(bin_edges|from_bin_cts)", like=(1 << 17, 2), bins=[16, 16])
    edges = Input(lambda x: x.sort().values, (17,))
    row("_histogramdd_from_bin_tensors", like=(1 << 17, 2), bins=[edges] * 2)
    row("bincount", self=_below(1000), weights=Input(), like=(1 << 19,))

    # Losses and norms.
    row("nll_loss_(nd|forward)|cross_entropy_loss|multi_margin_loss", target=_below(1024, 512))
    row("nll_loss2d_forward", target=_below(32, 4, 64, 64))
    lists = _below(128, 800, 5).then(lambda x: torch.constant_pad_nd(x, (0, 123), -1))
    row("multilabel_margin_loss_forward", like=_POINTS, target=lists)
    row("kl_div", target=_UNIT)
    lengths = dict(input_lengths=[200] * 16, target_lengths=[40] * 16, like=(200, 16, 32))
    row("_ctc_loss", lengths, log_probs=_LOGS, targets=_below(32, 16, 40, least=1))
    row("(native_)?layer_norm|rms_norm", normalized_shape=1024, weight=(1024,), bias=(1024,))
    channels = dict(like=_IMAGES, weight=(32,), bias=(32,))
    row("(native_)?group_norm", channels, num_groups=8, group=8, N=4, C=32, HxW=64 * 64)
    row("(native_)?batch_norm", channels)
    running = Input(lambda x: x.abs() + 1, (32,))
    row(
        "_(native_)?batch_norm_.*",
        channels,
        running_mean=running,
        running_var=running,
        backward=False,
    )
    row("_weight_norm", g=(512, 1))
    row("renorm", p=2, dim=0, maxnorm=1)

    # Indices.
    row("index_(add|reduce)", dim=0, index=_below(512, 512), reduce="amax")
    row("index_copy", dim=0, index=_steps(512))
    row("scatter_(add|reduce)", dim=0, index=_below(512), reduce="sum")
    row("scatter", dim=0, index=_below(512))
    row("put", index=_below(1 << 19), accumulate=True)
    row("_index_put_impl", indices=[_below(512, 512)], accumulate=True)
    row(
        "embedding(_renorm)?", like=(8192, 128), indices=_below(8192, 4096), max_norm=1, norm_type=2
    )
    row("unfold", dimension=1, size=8, step=4)
    window = dict(kernel_size=[3, 3], dilation=[1, 1], padding=[1, 1], stride=[1, 1])
    row("col2im", window, like=(4, 16 * 9, 32 * 32), output_size=[32, 32])
    row("segment_reduce", like=(16384, 64), reduce="sum", offsets=_steps(1025, 16))
    bags = dict(
        indices=_below(2000, 1 << 16), offsets=_steps(2048, 32), like=(2000, 64), family=_PRODUCTS
    )
    row("_embedding_bag(_forward_only)?", bags)
    row("_embedding_bag", bags, like=(100_000, 64), indices=_below(100_000, 1 << 16))
    row("_embedding_bag", bags, per_sample_weights=(1 << 16,), label="weighted")
    row("_embedding_bag_forward_only", bags, mode=2, label="max", family=_REST)
    for label, layout in (("COO", torch.sparse_coo), ("CSR", torch.sparse_csr)):
        sparse = dict(self=_graph(layout), label=label, like=(20_000, 64))
        row("mm.default", sparse, family=_PRODUCTS)
        row("mv", sparse, vec=(20_000,))
    row("add|sum.default|tanh", each=_graph(torch.sparse_coo), label="COO")
    row("_coalesce", self=_graph(torch.sparse_coo, coalesced=False))
    row(
        "sparse_sampled_addmm.*",
        self=_graph(torch.sparse_csr),
        mat1=(20_000, 64),
        mat2=(64, 20_000),
    )

    # Images.
    row("adaptive_(avg|max)_pool.d|_adaptive_avg_pool.d", output_size=7)
    for dims, size in ((1, 2048), (2, 128), (3, 32)):
        row(f"_?upsample_[a-z_]*{dims}d(.default)?", output_size=size)
    row("_upsample_.*_aa", like=(2, 3, 480, 640), output_size=224)
    for dims, shape, pool in (2, _IMAGES, F.max_pool2d), (3, _VOLUME, F.max_pool3d):
        halved = (*shape[:2], *[shape[2] // 2] * dims)
        row(
            f"max_unpool{dims}d",
            like=halved,
            indices=_places(pool, shape),
            output_size=shape[2],
            stride=2,
            padding=0,
        )
        samples = Input(torch.sigmoid, (*shape[:2], dims))
        row(f"fractional_max_pool{dims}d", output_size=halved[2], random_samples=samples)
        row(f"re(flec|plica)tion_pad{dims}d", padding=[1] * 2 * dims)
        grid = Input(torch.tanh, (shape[0], *shape[2:], dims))
        row(f"_?grid_sampler_{dims}d.*" + "|grid_sampler" * (dims == 2), like=shape, grid=grid)
    row("re(flec|plica)tion_pad1d", padding=[1, 1])

    # Products.
    row("linear|matmul|(add)?mm.default|tensordot", like=_SQUARE, dims_self=1, dims_other=0)
    row("mv", vec=(1024,))
    row("addmv.default", self=(512,), vec=(1024,))
    row("addr", vec1=(512,), vec2=(1024,))
    row("(badd)?bmm.default", like=(32, 128, 128))
    row("addbmm", like=(32, 128, 128), self=(128, 128))
    row("_int_mm", each=Input(lambda x: (x * 8).char()), like=_SQUARE)
    row(
        "linalg_multi_dot|chain_matmul|einsum",
        tensors=[_SQUARE] * 3,
        matrices=[_SQUARE] * 3,
        equation="ij,jk,kl",
        backward=False,
    )
    row("linalg_cross", like=(100_000, 3))
    row("cdist|_[cp]dist_forward", like=_POINTS, p=2)
    row("_cdist_forward", like=_POINTS, p=1, label="p=1")
    row("_pdist_forward", like=(1000, 3))
    for dims, channels_in in ((1, 32), (2, 32), (3, 16)):
        family = _PRODUCTS if dims == 3 else _REST
        filters = dict(weight=(channels_in, channels_in, *[3] * dims), family=family)
        row(f"conv{dims}d", filters, padding=1)
        row(f"conv{dims}d.padding", filters, padding="same")
        row(f"conv_transpose{dims}d", filters, stride=2, weight=(channels_in, 16, *[2] * dims))
    row("_?convolution", like=_IMAGES, weight=(32, 32, 3, 3))
    row(".*scaled_dot_product_attention.*", like=_HEADS, is_causal=True)
    for name, gates in (("lstm", 4), ("gru", 3), ("rnn_(tanh|relu)", 1)):
        weight = _small(gates * 256, 256)
        cell, layer = ([x, x] if gates == 4 else x for x in ((256, 256), (1, 32, 256)))
        row(f"{name}_cell", like=(256, 256), hx=cell, w_ih=weight, w_hh=weight)
        sizes = Input(lambda x: torch.full(x.shape, 32), (32,))
        steps = dict(input=(32, 32, 256), data=(32 * 32, 256), batch_sizes=sizes, batch_first=False)
        row(rf"{name}\.(input|data)", steps, hx=layer, params=[weight] * 2)

    # Transforms and solvers.
    for shape in (3000, 400), (2048, 512), (1, 2**20), (256, 1009):
        row("_fft_r2c", like=shape, dim=1)
    row("_fft_c2r", each=_COMPLEX, like=(2048, 257), dim=1, last_dim_size=512)
    for shape, along in ((1024, 1024), [1]), ((1, 100_003), [1]), ((24, 224, 224), [1, 2]):
        row("_fft_c2c", each=_COMPLEX, like=shape, dim=along)
    for shape in _SQUARE, (128, 32, 32), (10_000, 4, 4):
        matrices = dict(each=Input(_definite), like=shape, B=(*shape[:-1], 1))
        family = _FACTORISATIONS if shape is _SQUARE else _REST
        row(
            "linalg_(cholesky_ex|lu_factor_ex|qr|inv_ex)|_linalg_(slogdet|solve_ex)",
            matrices,
            family=family,
        )
        row("linalg_solve_triangular", matrices, B=shape)
    square = dict(each=Input(_definite), like=_SQUARE)
    row("cholesky|linalg_lu|geqrf", square, family=_FACTORISATIONS)
    row("_linalg_det", square, each=Input(lambda x: _definite(x) / 1.8), family=_FACTORISATIONS)
    row("linalg_solve_triangular", square, B=(512, 1), label="one column")
    row("cholesky_(solve|inverse)|triangular_solve", square)
    pivots = _steps(512).then(lambda x: x.int() + 1)
    row("linalg_lu_solve|lu_unpack", square, pivots=pivots, LU_pivots=pivots)
    reflections, tau = _small(*_SQUARE), Input(torch.ones_like, (512,))
    row("linalg_householder_product|ormqr", each=reflections, tau=tau, input2=tau)
    row("linalg_matrix_exp", each=_small(320, 320))
    return table


#: Where a backward operator's name does not begin with that of its forward one.
_FORWARD = {
    "batch_norm_backward": "_batch_norm_with_update",
    "embedding_dense_backward": "embedding",
    "_embedding_bag_per_sample_weights_backward": "_embedding_bag",
}
#: torch has no kernel for these on a CPU, or one that only says no.
WITHOUT_PEER = re.compile(".*(cudnn|miopen).*|_fused_.*|_masked_scale")


def _first(function: Callable[..., Any], *arguments: Any) -> Tensor:
    """Its first result, as real numbers. The others are often a kernel's private notes."""
    y = function(*arguments)
    y = arguments if y is None else y
    while not isinstance(y, Tensor):
        y = y[0]
    if y.layout is not torch.strided:
        y = (y.coalesce() if y.is_sparse else y).values()
    return torch.view_as_real(y) if y.is_complex() else y


def _case(name: str, function: Any, *shapes: Any, family: str = _REST, **more: Any) -> Case:
    more |= {"context": rr.override, "together": True, "details": {"family": family}}
    layout = " x ".join(map(str, shapes[0])) if shapes else "no input"
    function = partial(_first, function)
    return Case(name, torch.float32, layout, function, {"torch": function}, shapes, **more)


def _served(name: str, routes: Any, table: _Table) -> Iterator[Case]:
    forward = name
    if stem := re.fullmatch("(.*)_backward(_data)?", name):
        forward = _FORWARD.get(name) or next(filter(overloads, (f"{stem[1]}_forward", stem[1])))
    listed = [given for pattern, given in table if re.fullmatch(pattern, forward)]
    if "per_sample_weights" in name:
        listed = [given for given in listed if "per_sample_weights" in given]
    for given in [x for x in listed if not stem or x.get("label") != "COO"] or [{}]:
        call, family = Call(forward, given, _USUAL), given.get("family", _REST)
        case = partial(_case, family=family, arrange=call.arguments)
        if stem:
            recorded = partial(call.backward_call, name)
            cases = [case(name, lambda call: call(), *call.shapes, arrange=recorded)]
        else:
            draws = call.operator.may_draw(()) and "bidirectional" not in call.values
            check = distributed_alike if draws else close_to_peer
            cases = [case(name, call, *call.shapes, check=check)]
            # Above autograd, a route has a derivative of its own.
            own = any(route.above_autograd for _, route in find(routes, call.operator))
            if own and given.get("backward", "label" not in given):
                cases.append(replace(cases[0], backward=True))
        label = f", {given['label']}" if "label" in given else ""
        yield from (replace(x, layout=x.layout + label) for x in cases)


def _operators() -> Iterator[Case]:
    routes, table = routes_of(set(GROUPS) - {"collectives"}), list(_arguments())
    # The first two have routes only for their `out=` forms, and the last is for a sparse tensor.
    for name in (*routes, "randperm.default", "bernoulli.default", "sum.default"):
        if overloads(name) and not WITHOUT_PEER.fullmatch(name) and name != "renorm_":
            yield from _served(name, routes, table)


def _two_optimizers(kind: Any, *tensors: Tensor) -> list[Any]:
    """Ours and torch's each have weights of their own."""
    copies = [[torch.nn.Parameter(x.clone()) for x in tensors] for _ in "12"]
    for weights in copies:
        for weight, grad in zip(weights, reversed(tensors), strict=True):
            weight.grad = grad.clone()
    return [kind(weights, fused=True) for weights in copies]


def _step(k: int, *optimizers: torch.optim.Optimizer) -> Tensor:
    optimizers[k].step()
    return optimizers[k].param_groups[0]["params"][0].detach()


def _training() -> Iterator[Case]:
    large = itertools.product(("AdamW", "SGD", "Adagrad"), MAIN, [[(768, 768)] * 16])
    for name, dtype, shapes in (*large, ("AdamW", torch.float32, [(8, 512)] * 300)):
        kind = partial(getattr(torch.optim, name), **{"momentum": 0.9} if name == "SGD" else {})
        options: Any = {"arrange": partial(_two_optimizers, kind), "family": _FUSED}
        case = _case(f"fused {name}", partial(_step, 0), *shapes, **options)
        peers = {"torch": partial(_step, 1)}
        yield replace(case, dtype=dtype, layout=f"{len(shapes)} of {case.layout}", peers=peers)


@suite(
    "operators",
    "every operator that the override serves, and the fused optimizers",
    *(
        at_most(f"{name}: time over torch's", x, lambda r, n=name: r.case.details["family"] == n)  # type: ignore[misc]
        for name, x in _TARGETS.items()
    ),
)
def _cases(bench: Bench) -> Iterator[Case]:
    return itertools.chain(_operators(), _training())
