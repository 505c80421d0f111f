"""Hold every operator that a strict override lets through to the promise, on torch's own samples.

    python tests/support/opinfo_sweep.py                       # all of it
    python tests/support/opinfo_sweep.py add 'nn.functional.*' # some operators
    python tests/support/opinfo_sweep.py --part 3/8            # every eighth, from the third
    python tests/support/opinfo_sweep.py --device cuda         # a device against the CPU

Each OpInfo sample is a case in float32 and in bfloat16. More cases are made from the samples: with
edge values, stretched until vector loops and threads take part, and in mixed dtypes. No list says
which operators count: a case is checked unless the override refuses it or reports it as random.
"""

import argparse
import collections
import contextlib
import fnmatch
import functools
import io
import itertools
import math
import os
import pickle
import random
import re
import subprocess
import sys
import time
import warnings
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import reduce_runtime as rr
from helpers import bits
from reduce_runtime._override.audit.auditor import _UNKNOWN
from reduce_runtime._override.audit.ledger import with_serving
from reduce_runtime._override.operators import device_of

#: Other machines, as far as this one can imitate them. The sweep itself runs on one thread.
MACHINES = {
    "no vectors, 3 threads": {
        "ATEN_CPU_CAPABILITY": "default",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
        "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
        "MKL_CBWR": "COMPATIBLE",
        "SWEEP_THREADS": "3",
    },
    "AVX2, 2 threads": {
        "ATEN_CPU_CAPABILITY": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "SWEEP_THREADS": "2",
    },
}
STRICT = {"ops": "all", "strict": True}
CHECKS = ("values", "gradients", "edits", "layout", "no_grad", "alone", "machine")
CLOSENESS = ("values", "gradients")


def always(case):
    return True


def has_ties(case):
    return len(dense(case.tensors[0]).nan_to_num().unique()) < case.tensors[0].numel()


#: Operators, the checks that they skip, for which cases, and why.
EXCLUSIONS = [
    (r".*empty.*|resize_.*", (*CHECKS, "device"), always, "some memory was never written"),
    (r"as_strided.*", ("layout", "alone", "device"), always, "its arguments address the storage"),
    (r"(nan)?quantile", ("gradients",), has_ties, "it goes to whichever equal value sorts there"),
    (
        r"(arg|m)?sort|topk|kthvalue|mode",
        CLOSENESS,
        has_ties,
        "equal values keep their order, unlike in torch",
    ),
    (
        r"signbit|copysign",
        CLOSENESS,
        lambda case: (case.tensors[-1].isnan() & case.tensors[-1].signbit()).any(),
        "a NaN counts as positive, since its sign depends on the processor that made it",
    ),
    (
        r"fft\..*|stft",
        CLOSENESS,
        lambda case: not all_finite(case.tensors),
        "which results an infinity or a NaN spoils depends on how the length is factored",
    ),
    (
        r".*(di|poly)gamma.*",
        CLOSENESS,
        lambda case: (((x := case.tensors[0].double()) == x.round()) & (x < 0)).any(),
        "torch's trigamma is finite at its negative poles, since it rounds pi x",
    ),
    (
        r"(linalg\.)?(cholesky|lu|qr|geqrf|ormqr|householder|solve|triangular|inv|tensor(inv|solve)"
        r"|(s?log)?det|matrix_(exp|power)|cdist).*|.*pdist",
        (*CLOSENESS, "alone"),
        lambda case: not all_finite(case.tensors),
        "each library spreads NaN in its own way, and torch's largest distance skips it",
    ),
    (
        r"linalg.cholesky_ex",
        CLOSENESS,
        lambda case: call(case)[1].any(),
        "the factor of a matrix that is not positive definite is undefined",
    ),
    (
        r"(linalg.)?lu_solve",
        ("gradients",),
        lambda case: (call(case)[0].abs() > 1e12).any(),
        "a stretched factor can be so ill-conditioned that the gradient's terms near overflow",
    ),
    (r"_segment_reduce.*", ("alone",), always, "its lengths must add up to the data's"),
    (
        r".*conv_transpose\dd",
        CLOSENESS,
        lambda case: not all_finite(case.tensors[1:2]),
        "zeros beyond the input's edge meet the weight",
    ),
    (
        r"mode|unique",
        CLOSENESS,
        lambda case: case.tensors[0].isnan().any(),
        "torch's kernel sorts by `<`, for which NaN has no place",
    ),
    (
        r"_?native_.*_norm.*",
        ("values",),
        lambda case: case.tensors[0].isinf().any(),
        "the mean of a row with an infinity is infinite in some of torch's norms, NaN in others",
    ),
    (
        r".*scaled_dot_product_attention",
        CLOSENESS,
        lambda case: case.edgy,
        "a mask alone hides a key, NaN and all; torch reads its NaN, and hides a score of -inf",
    ),
    (
        r".*(scaled_dot_product_attention|rms_norm)",
        ("edits",),
        lambda case: case.tensors[0].itemsize == 2,
        "it saves its inputs as torch's fused kernels do, where the unfused one saves wider copies",
    ),
]

EDGES = [0.0, 1e-45, 1e-39, 2e-38, 1e-20, 0.1, 0.5, 1.0, 1.5, 2.5, 3.0, 6.0, 20.0, 88.5, 301.0]
EDGES = [sign * x for sign in (1, -1) for x in (*EDGES, math.inf, math.nan)]
HUGE = [sign * x for sign in (1, -1) for x in (2.0**24, 1e20, 3e38)]
#: The dtypes of the first floating tensor and of the others.
MIXTURES = [
    (torch.bfloat16, torch.int64),
    (torch.bfloat16, torch.float32),
    (torch.int64, torch.bfloat16),
    (torch.float16, torch.int32),
    (torch.float32, torch.float64),
    (torch.float16, torch.bfloat16),
    (torch.float64, torch.float16),
    (torch.float32, torch.bool),
]
#: Samples are multiplied by this to become integers.
WHOLE = 401
#: Two AVX-512 vectors of bfloat16 and a tail; and enough for torch to split among three threads.
LONG, LARGE = 67, 70_001
#: A few operators have hundreds of samples. The seed picks so many of them for each dtype.
SAMPLES = 32

stock = functools.partial(with_serving, True)


@functools.cache
def operators():
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal import common_methods_invocations as db

        torch.backends.__allow_nonbracketed_mutation_flag = True  # the import forbids that
    lists = [getattr(db, name) for name in dir(db) if fnmatch.fnmatch(name, "foreach_*_op_db")]
    return {op.full_name: op for op in itertools.chain(db.op_db, *lists)}


class Case(NamedTuple):
    name: str
    label: str
    args: tuple
    kwargs: dict
    #: None for the function, "in place", or the dtype of `out=`.
    form: Any = None
    #: It holds edge values.
    edgy: bool = False

    @property
    def tensors(self):
        return tensors_in((self.args, self.kwargs))

    @property
    def is_sample(self):
        return "," not in self.label

    def map(self, function, label="", **changes):
        """With a function applied to each strided tensor. Floats go on requiring grad."""

        def mapped(x):
            y = function(x.detach()) if x.layout is torch.strided else x.detach().clone()
            return y.requires_grad_(x.requires_grad and (y.is_floating_point() or y.is_complex()))

        args, kwargs = stock(tree_map_only, Tensor, mapped, (self.args, self.kwargs))
        return self._replace(args=args, kwargs=kwargs, label=self.label + label, **changes)

    def without_grad(self, **changes):
        args, kwargs = tree_map_only(Tensor, Tensor.detach, (self.args, self.kwargs))
        return self._replace(args=args, kwargs=kwargs, **changes)

    def __str__(self):
        shown = tree_map_only(
            Tensor, lambda x: f"{str(x.dtype)[6:]}{list(x.shape)}", (self.args, self.kwargs)
        )
        return f"{self.name} [{self.label}] {str(shown)[:200]}".replace("'", "")


def tensors_in(value):
    return [x for x in tree_leaves(value) if isinstance(x, Tensor)]


# Running a case.


class Outcome(NamedTuple):
    results: list
    gradients: list
    #: The results' gradients, which the backward pass started from.
    seeds: list

    @property
    def tensors(self):
        return [*self.results, *self.gradients]


def call(case):
    op = operators()[case.name]
    if case.form == "in place":
        op.inplace_variant(*case.args, **case.kwargs)
        return tensors_in(case.args[0])
    device = device_of(case.args, case.kwargs)
    out = {"out": torch.empty(0, dtype=case.form, device=device)} if case.form else {}
    returned = tree_leaves(op(*case.args, **case.kwargs, **out))
    numbers = [stock(torch.tensor, y) for y in returned if isinstance(y, (bool, int, float))]
    return [*tensors_in(returned), *numbers]


def run(case, layout=torch.clone, seeds=None):
    case = case.map(layout)
    results = call(case)
    inputs, outputs = ([x for x in xs if x.requires_grad] for xs in (case.tensors, results))
    gradients = []
    if inputs and outputs and all(y.layout is torch.strided for y in outputs):
        seeds = stock(lambda: [*map(layout, seeds(outputs) if seeds else map(seed_for, outputs))])
        seeds = [seed.to(y.device) for seed, y in zip(seeds, outputs, strict=False)]
        gradients = torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)
    return Outcome(*stock(lambda: [[*map(dense, xs)] for xs in (results, gradients)]), seeds)


def seed_for(y):
    """Values that bfloat16 holds, so that every dtype starts from the same."""
    return ((torch.arange(y.numel()) * 37 % 101 - 40) / 32).view(y.shape).to(y.dtype)


def dense(x):
    x = x.detach() if x.layout is torch.strided else x.detach().to_dense()
    x = x.clone() if x._is_zerotensor() else x  # a gradient that has no memory
    return x.cpu().cfloat() if x.dtype == torch.complex32 else x.cpu()  # it has few operators


def attempt(function, *args):
    """Its result, or the error that it raised."""
    try:
        return function(*args)
    except Exception as error:
        return error


def failed(outcome):
    return isinstance(outcome, Exception)


# Making cases.


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float64)) if is_inexact(x) else x


def is_inexact(x):
    return x.is_floating_point() or x.is_complex()


def with_edges(case, rng):
    """A share of the floats become edge values, or the call's own numbers, which may be bounds."""
    numbers = [x for x in tree_leaves((case.args, case.kwargs)) if type(x) is float]
    pool = rng.choice([EDGES, EDGES + HUGE, [0.0, -0.0], [math.nan, -math.nan], [-math.inf]])
    pool = torch.tensor([*pool, *numbers, *[-x for x in numbers]], dtype=torch.float64)
    share = rng.choice([0.05, 0.3, 0.9])

    def edged(x):
        if not x.is_floating_point():
            return x
        edges = pool[torch.randint(len(pool), x.shape)].to(x.dtype)
        return torch.where(torch.rand(x.shape) < share, edges, x)

    return case.map(edged, ", edges", edgy=True)


def edge_grid(case, edges):
    """Every edge value, or pair of them, in place of a first tensor and those of its shape."""
    edges, shape = torch.tensor([*edges, 0.3], dtype=torch.float64), case.tensors[0].shape
    grids = itertools.cycle(torch.meshgrid(edges, edges, indexing="xy"))

    def spread(x):
        if x.shape != shape or not x.numel():
            return x
        if x.is_floating_point():
            return next(grids).to(x.dtype)
        return x.flatten()[0].expand(len(edges), len(edges))

    grid = case.map(spread, ", grid", edgy=True)
    return grid if shapes_fit(grid, case) else None


def shapes_fit(changed, case):
    """Some of torch's CPU kernels do not check shapes and would write out of bounds."""

    def fails_on_meta(case):
        return failed(attempt(call, case.map(lambda x: x.to("meta")).without_grad()))

    first = changed.tensors[0].shape
    if case.name.startswith("_segment_reduce"):  # nor do these three on meta tensors
        return False
    if case.name == "lu_unpack":
        return changed.tensors[1].shape == (*first[:-2], min(first[-2:]))
    if case.name == "nn.functional.ctc_loss" and first[-1] < case.tensors[0].shape[-1]:
        return False
    if all(x.shape == changed.tensors[0].shape for x in changed.tensors):
        return True
    return not fails_on_meta(changed) or fails_on_meta(case)


def in_dtypes(case, first, others):
    dtypes = itertools.chain([first], itertools.repeat(others))

    def converted(x):
        if not x.is_floating_point():
            return x
        dtype = next(dtypes)
        # Whole numbers beyond what 16 bits hold, and the last digits of a wider float.
        scale = 1 + 2**-30 if dtype.is_floating_point else WHOLE
        return (x.double().nan_to_num(1, 1, 1) * scale).to(dtype)

    return case.map(converted, f", {first} with {others}".replace("torch.", ""))


def along_a_dim(case, dim, change):
    """Ways to change one dim of the first tensor, with the dims of others that may go with it."""
    first = case.tensors[0]
    size, last = first.shape[dim], dim - first.ndim
    choices = [
        lambda x: [last],
        lambda x: [dim],
        lambda x: [0],
        lambda x: [],
        lambda x: range(x.ndim),
    ]
    seen = set()
    for choose in choices:
        dims = [
            {d % x.ndim for d in choose(x) if -x.ndim <= d < x.ndim and x.shape[d] == size}
            for x in case.tensors
            if x.layout is torch.strided
        ]
        dims[:1] = [{dim}]
        if repr(dims) not in seen:
            seen.add(repr(dims))
            each = iter(dims)
            yield case.map(lambda x, each=each: functools.reduce(change, next(each), x))


def stretched(case, rng, large):
    """With one dim longer, if torch takes that."""

    def resized(size):
        def change(x, dim):
            y = x.index_select(dim, torch.arange(size) % x.shape[dim])
            return y * (1 - torch.rand(y.shape) / 4).to(y.dtype) if y.is_floating_point() else y

        return along_a_dim(case, dim, change)

    def elements(case):
        outcome = attempt(call, case.map(torch.clone))
        if failed(outcome) or (large and len(outcome) > 8):  # as many results as rows are slow
            return 0
        return max(x.numel() for x in (*case.tensors, *outcome))

    first = case.tensors[0]
    if not (first.ndim and first.numel() and first.layout is torch.strided):
        return None
    dim = rng.choice([0, first.ndim - 1, rng.randrange(first.ndim)])
    for way, longer in enumerate(resized(LONG)):
        if not shapes_fit(longer, case) or not 0 < (count := elements(longer)) < 4 * LARGE:
            continue
        if large and count < LARGE:
            # A result may grow with a power of the length, as an outer product does.
            doubled = elements(next(itertools.islice(resized(2 * LONG), way, None)))
            size = int(LONG * (LARGE / count) ** (1 / max(1, math.log2(doubled / count or 1))))
            longer = next(itertools.islice(resized(size | 1), way, None))
        return longer._replace(label=f"{case.label}, {'large' if large else 'long'}")
    return None


# torch seeds each sample, and to do so walks the whole stack for notes that nobody reads.
@mock.patch("traceback.format_stack", list)
@mock.patch("inspect.stack", list)
def samples(op, dtype):
    if dtype not in op.supported_dtypes("cpu"):
        return []
    grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    short = {"num_input_tensors": [2]} if op.name.startswith("_foreach_") else {}
    found = op.sample_inputs("cpu", dtype, grad and dtype.is_floating_point, **short)
    return [
        Case(op.full_name, f"{str(dtype)[6:]} #{k}", (x.input, *x.args), x.kwargs)
        for k, x in enumerate(found)
        if device_of((x.input, *x.args), x.kwargs) in ("cpu", torch.device("cpu"))
    ]


def cases_of(op, seed, most, is_let_through):
    """Samples, and some cases of each other kind. With `most`, as many picked from all."""
    rng = random.Random(f"{op.full_name} {seed}")
    torch.manual_seed(rng.getrandbits(32))
    recipes = []

    def add(count, cases, recipe):
        picked = rng.sample(cases, min(count, len(cases)))
        recipes.extend(functools.partial(recipe, case) for case in picked)

    def longer(case, large=False):
        return stretched(case, rng, large) or case

    def written(case):
        forms = ["in place"] * bool(op.inplace_variant)
        forms += [torch.bfloat16, torch.float32, torch.float64] * op.supports_out
        form = rng.choice(forms or [None])
        return case.without_grad(label=f"{case.label}, to {form}", form=form)

    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        plain = samples(op, dtype)
        rng.shuffle(plain)
        wanted = most or (SAMPLES if dtype.is_floating_point else 4)
        plain = [*itertools.islice(filter(is_let_through, plain[: 3 * wanted]), wanted)]
        filled = [case for case in plain if any(x.numel() for x in case.tensors)]
        shaped = [c for c in filled if c.tensors[0].ndim and c.tensors[0].numel()]
        shaped = [case for case in shaped if case.tensors[0].layout is torch.strided]
        add(SAMPLES if dtype.is_floating_point else 4, plain, lambda case: case)
        if not dtype.is_floating_point:
            continue
        add(4, filled, lambda case: with_edges(case, rng))
        add(2, shaped, longer)
        add(4, shaped * 2, lambda case: with_edges(longer(case), rng))
        add(1, shaped, lambda case: longer(case, large=True))
        add(1, shaped, lambda case: edge_grid(case, EDGES))
        add(1, shaped, lambda case: edge_grid(case, EDGES + HUGE))
        add(1, shaped, lambda case: written(longer(case)))
        if dtype is torch.float32:
            # Among them are the samples with an operand of one element, or of none.
            several = [case for case in filled if len(case.tensors) > 1]
            add(8, several, lambda case: in_dtypes(longer(case), *MIXTURES[0]))
            for to in MIXTURES:
                add(1, filled, lambda case, to=to: in_dtypes(longer(case), *to))
            for to in rng.sample(MIXTURES, 3):
                add(1, filled, lambda case, to=to: written(in_dtypes(longer(case), *to)))
    for recipe in rng.sample(recipes, min(most, len(recipes))) if most else recipes:
        torch.manual_seed(rng.getrandbits(32))
        if case := recipe():
            yield case


# Comparing.


def moved(ours, others):
    """How two lists of tensors differ in their bits, if they do. All NaNs count as one."""
    if [(x.dtype, x.shape) for x in ours] != [(y.dtype, y.shape) for y in others]:
        return "other dtypes or shapes"
    for k, (x, y) in enumerate(zip(ours, others, strict=True)):
        x, y = (torch.view_as_real(z.resolve_conj()) if z.is_complex() else z for z in (x, y))
        if (wrong := (bits(x) != bits(y)) & ((x == x) | (y == y))).any():
            return described(k, wrong, x, y)
    return None


def described(k, wrong, x, y):
    at = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum())} of {wrong.numel()}"
    return f"tensor {k}, {count}, as {x[at].item()!r} and {y[at].item()!r} at {list(at)}"


def is_one_step(case):
    """Whether each element of the result is one function of one element of each input."""
    kind = type(operators()[case.name]).__name__
    return kind in ("UnaryUfuncInfo", "BinaryUfuncInfo") and "alpha" not in case.kwargs


def all_finite(tensors):
    return all(x.isfinite().all() for x in tensors)


def far(case, ours, theirs, wide, gradients):
    """Where ours is not close to float64, unless torch's own result is about as far from it."""
    dtypes = [x.dtype for x in (*case.tensors, *ours) if is_inexact(x)]
    share = max([1e-4, *[4 * torch.finfo(dtype).eps for dtype in dtypes]])
    one_step = is_one_step(case)
    floats = [dense(x).flatten() for x in case.tensors if x.is_floating_point()]
    if (
        case.edgy
        and not one_step
        and any((x.nan_to_num(0, 0, 0).abs() > 1e6).any() for x in floats)
    ):
        return None  # sums of huge terms overflow and cancel by their order, which is ours
    # Infinities meet in another order in our sums, and an absent term is 0 even beside one.
    indeterminate = not one_step and any(x.isinf().any() for x in floats)
    for k, (x, own, y) in enumerate(zip(ours, theirs, wide, strict=True)):
        if x.shape != y.shape or not x.numel():
            y = own
        fine = (x == own) | (x == y.to(x.dtype)) | (x.isnan() & (own.isnan() | y.isnan()))
        if is_inexact(x) and x.numel():
            # Integers have no float64 form, and torch's float32 sinh overflows a little early.
            fine |= (y.dtype == torch.float32) & (2 * x == y) & y.isinf()
            x, own, y = map(widened, (x, own, y))
            # Cancellation leaves an error in proportion to the other elements.
            scale = y.abs().where(y.abs() < 1e4, 0).max().clamp(min=0.1)
            if not one_step and re.search(r", int64 with|with int", case.label):
                scale = max(scale, WHOLE)
            error = (own - y).abs()
            slack = error if one_step else error.nan_to_num(0, 0).max()
            fine |= ((x - y).abs() <= share * (y.abs() + scale) + 2 * slack) & y.isfinite()
            if case.edgy:  # torch has no one answer, or no gradient at all
                fine |= (own.isfinite() != y.isfinite()) | (gradients & ~y.isfinite())
                fine |= y.isnan() & (indeterminate | (x.isinf() & (not one_step)))
                if gradients and x.shape == case.tensors[0].shape:
                    fine |= dense(case.tensors[0]).isnan()
        if not fine.all():
            return described(k, ~fine, x, y)
    return None


def every_other(x):
    return torch.stack([x, x], -1)[..., 0]


def reversed_dims(x):
    order = tuple(reversed(range(x.ndim)))
    return x.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1).clone() if x.ndim > 2 else x.clone()


def edited(case, what):
    """Change the results or the inputs in place, between the call and its backward pass."""
    leaves = case.map(torch.clone)
    args, kwargs = tree_map_only(Tensor, torch.clone, (leaves.args, leaves.kwargs))
    case = case._replace(args=args, kwargs=kwargs)
    with torch.set_grad_enabled(what != "results of no_grad"):
        results = call(case)
    for x in filter(is_inexact, case.tensors if what == "inputs" else results):
        x.add_(torch.ones((), dtype=x.dtype, requires_grad=True))
    outputs = [y for y in results if y.requires_grad]
    torch.autograd.backward(outputs, [stock(seed_for, y) for y in outputs])


def strides(x):
    return x.numel() and [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1]


class Fault(NamedTuple):
    case: Case
    check: str
    how: str
    what: str

    def __str__(self):
        return f"{self.case}: {self.check}{self.how and f' ({self.how})'}: {self.what}"


class Sweep:
    """A context in which `check` yields what is wrong with a case."""

    def __init__(
        self, machines=MACHINES, backend="reference", options=STRICT, checks=CHECKS, device=None
    ):
        self.machines, self.backend, self.options, self.checks = machines, backend, options, checks
        self.on = device
        if device:
            self.machines, self.checks = {}, ["device"]
        self.counts = collections.Counter()
        self.let_through = set()
        #: The served operators that refused a case, and why.
        self.declined = set()

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.workers = {
                name: stack.enter_context(
                    subprocess.Popen(
                        [sys.executable, __file__, "--worker"],
                        env=os.environ | variables,
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                    )
                )
                for name, variables in self.machines.items()
            }
            for worker in self.workers.values():
                send(worker.stdin, (self.backend, self.options))
            stack.enter_context(torch.random.fork_rng(devices=[]))
            self.handle = stack.enter_context(overridden(self.backend, self.options, threads=1))
            self.close = stack.pop_all().close
        return self

    def __exit__(self, *exception):
        self.close()

    def operator(self, name, seed=0, most=0):
        def is_let_through(case):
            return not with_serving(False, self.watched, case.without_grad())[1]

        cases = cases_of(operators()[name], seed, most, is_let_through)
        while case := stock(next, cases, None):
            yield from self.check(case)

    def watched(self, case):
        """Its outcome, and whether the override refused it or listed it as outside the promise."""
        before, state = self.handle.outside, torch.get_rng_state()
        self.handle._ledger.drawers.clear()
        outcome = attempt(run, case)
        is_unseeded = not torch.equal(state, torch.get_rng_state())  # most OpInfos seed themselves
        is_outside = is_refusal(outcome) or is_unseeded or self.handle.outside != before
        self.counts["cases refused or unseeded"] += is_outside
        if is_refusal(outcome) and _UNKNOWN not in str(outcome):
            self.declined.add(re.search(r"serve (\S+): (.*?)\. It was", str(outcome)).groups())
        return outcome, is_outside

    def check(self, case):
        if "grid_sample" in case.name and not stock(all_finite, case.tensors[1:]):
            return  # torch's kernel would read out of bounds
        theirs = stock(attempt, run, case)
        if failed(theirs):
            self.counts["cases that torch rejects"] += 1
            return
        ours, is_outside = self.watched(case)
        if is_outside:
            if any(x.requires_grad for x in case.tensors):  # it may be only the gradient
                yield from self.check(case.without_grad())
            return
        self.counts["cases checked"] += 1
        self.let_through.add(case.name)
        if failed(ours):
            yield Fault(case, "raises", "", f"{ours!r:.200}")
            return
        skipped = [
            check
            for pattern, checks, applies, _ in EXCLUSIONS
            if re.fullmatch(pattern, case.name) and stock(applies, case)
            for check in checks
        ]
        self.drew = bool(self.handle._ledger.drawers)
        if self.drew:  # only the types are torch's, and a row's place counts
            skipped += ["gradients", "alone"]
        if ", large" in case.label:  # it is there for the threads, and slow
            skipped += ["layout", "no_grad"]
        form = case.form and widened_form(case.form)
        wide = None if self.on else stock(attempt, run, case.map(widened, form=form))
        for worker in self.workers.values() if "machine" not in skipped else ():
            send(worker.stdin, tuple(case))  # they work on it during the other checks
        for check in self.checks:
            if check not in skipped:
                tried = attempt(list, getattr(self, check)(case, ours, theirs, wide))
                for how, fault in [("itself", repr(tried))] if failed(tried) else tried:
                    self.counts[f"checks of {check}"] += 1
                    if fault:
                        yield Fault(case, check, how, fault)

    # Each check yields what it tried, and the fault if there was one.

    def values(self, case, ours, theirs, wide):
        def form(outcome):
            return [(y.dtype, tuple(y.shape), strides(y)) for y in outcome.results]

        if form(ours) != form(theirs):
            yield "dtypes, shapes and strides", f"{form(ours)} and {form(theirs)}"
        elif not self.drew:
            wide = theirs if failed(wide) else wide
            yield "", stock(far, case, ours.results, theirs.results, wide.results, False)

    def gradients(self, case, ours, theirs, wide):
        if len(ours.gradients) != len(theirs.gradients):
            yield "", f"{len(ours.gradients)} gradients, and {len(theirs.gradients)} in torch"
        elif theirs.gradients and (is_one_step(case) or stock(all_finite, theirs.results)):
            wide = theirs if failed(wide) else wide
            yield "", stock(far, case, ours.gradients, theirs.gradients, wide.gradients, True)

    def edits(self, case, ours, theirs, wide):
        if theirs.gradients and case.is_sample:
            for what in ("results", "inputs", "results of no_grad"):
                if not failed(stock(attempt, edited, case, what)):
                    error = attempt(edited, case, what)
                    yield what, error and f"{error!r:.150}"

    def layout(self, case, ours, theirs, wide):
        rank = max([0, *[x.ndim for x in (*case.tensors, *ours.results)]])
        for layout in (every_other, reversed_dims, channels_last)[:rank]:
            other = attempt(run, case, layout)
            if not failed(other):
                yield layout.__name__, stock(moved, ours.tensors, other.tensors)
            elif not failed(stock(attempt, run, case, layout)):
                yield layout.__name__, f"{other!r:.200}"

    def no_grad(self, case, ours, theirs, wide):
        if theirs.gradients:
            other = attempt(run, case.without_grad())
            yield (
                "",
                f"{other!r:.200}" if failed(other) else stock(moved, ours.results, other.results),
            )

    def alone(self, case, ours, theirs, wide):
        """One index of a dim, for the tensors that torch's float64 shows not to need the others."""
        first = case.tensors[0] if case.tensors else torch.empty(0)
        if failed(wide) or not first.numel() or first.layout is not torch.strided:
            return
        longest = sorted(range(first.ndim), key=lambda dim: -first.shape[dim])[:1]
        if "max_pool" in case.name:  # for a window that is all padding, torch writes out of bounds
            longest = []
        for dim in {dim for dim in (0, *longest) if first.ndim and first.shape[dim] > 1}:
            size = first.shape[dim]
            at = size * 2 // 5

            def cut(wholes, parts, at=at, size=size):
                for x, part in zip(wholes, parts, strict=True):
                    for d in range(min(x.ndim, part.ndim)):
                        x = x.narrow(d, at, 1) if (x.shape[d], part.shape[d]) == (size, 1) else x
                    yield x

            def seeds(outputs):
                return [
                    x.to(y.dtype) for x, y in zip(cut(ours.seeds, outputs), outputs, strict=True)
                ]

            for row in along_a_dim(case, dim, lambda x, d, at=at: x.narrow(d, at, 1)):
                if not stock(shapes_fit, row, case):
                    continue
                form = case.form and widened_form(case.form)
                model = stock(attempt, run, row.map(widened, form=form), torch.clone, seeds)
                if failed(model) or len(model.tensors) != len(wide.tensors):
                    continue
                same = stock(lambda m=model: [*map(agree, cut(wide.tensors, m.tensors), m.tensors)])
                # A result that the cut leaves as large as it was can only agree by chance.
                if not same or not same[0] or model.tensors[0].shape == wide.tensors[0].shape:
                    continue
                other = attempt(run, row, torch.clone, seeds)
                if failed(other):
                    if not failed(stock(attempt, run, row, torch.clone, seeds)):
                        yield f"dim {dim}", f"{other!r:.200}"
                    break
                parts = cut(ours.tensors, other.tensors)
                found = zip(same, parts, other.tensors, ours.tensors, strict=True)
                pairs = [(x, y) for is_same, x, y, whole in found if is_same and x is not whole]
                yield f"dim {dim}", stock(moved, *zip(*pairs, strict=True))
                break

    def machine(self, case, ours, theirs, wide):
        for name, worker in self.workers.items():
            other = receive(worker.stdout)
            yield name, other if isinstance(other, str) else stock(moved, ours.tensors, other)

    def device(self, case, ours, theirs, wide):
        if "device" in case.kwargs:
            case = case._replace(kwargs=case.kwargs | {"device": self.on})
        ways = {"": lambda x: x.to(self.on, copy=True)}
        ranks = {x.ndim for x in case.tensors}
        if 0 in ranks and len(ranks) > 1:
            ways["scalars on the CPU"] = lambda x: x.to(self.on if x.ndim else "cpu", copy=True)
        if case.edgy and max(ranks) > 2:
            ways["channels_last"] = lambda x: channels_last(x).to(self.on)
        for how, move in ways.items():
            other = attempt(run, case, move)
            if not failed(other):
                yield how, stock(moved, ours.tensors, other.tensors)
            elif not failed(stock(attempt, run, case, move)):
                yield how, f"{other!r:.200}"


def agree(x, y):
    if x.shape != y.shape or not is_inexact(x):
        return torch.equal(x, y)
    # The reciprocals tell the two zeros apart.
    return all(torch.allclose(a, b, 1e-13, 0, True) for a, b in [(x, y), (1 / x, 1 / y)])


def widened_form(form):
    return form if form == "in place" else torch.float64


def is_refusal(outcome):
    return isinstance(outcome, rr.BackendError) and "strict" in str(outcome)


@contextlib.contextmanager
def overridden(backend, options, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    operators()
    try:
        chosen = contextlib.nullcontext() if backend == "default" else rr.use_backend(backend)
        with warnings.catch_warnings(), chosen, rr.override(**options) as handle:
            warnings.simplefilter("ignore")
            yield handle
    finally:
        torch.set_num_threads(before)


def send(pipe, message):
    saved = io.BytesIO()
    stock(torch.save, message, saved, pickle_protocol=5)  # pickle alone lacks some dtypes
    pickle.dump(saved.getvalue(), pipe)
    pipe.flush()


def receive(pipe):
    return stock(torch.load, io.BytesIO(pickle.load(pipe)), weights_only=False)


def work():
    """Be another machine: answer each case on standard input with its tensors, or its error."""
    cases, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # LAPACK prints its complaints
    threads = int(os.environ["SWEEP_THREADS"])
    with overridden(*receive(cases), threads), contextlib.suppress(EOFError):
        while True:
            outcome = attempt(run, Case(*receive(cases)))
            send(answers, f"{outcome!r:.200}" if failed(outcome) else outcome.tensors)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=["*"], help="OpInfo names, or patterns")
    parser.add_argument("--part", default="1/1", help="K/N: every Nth operator, from the Kth")
    parser.add_argument("--start", default="", help="resume at this operator")
    parser.add_argument("--most", type=int, default=0, help="at most so many cases of each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="reference", help="a name, or 'default'")
    parser.add_argument("--device", help="only compare this device's bits with the CPU's")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.worker:
        return work()
    part, parts = map(int, given.part.split("/"))
    names = [x for x in sorted(operators()) if any(fnmatch.fnmatch(x, y) for y in given.names)]
    names = [name for name in names[part - 1 :: parts] if name >= given.start]
    if not names:
        parser.error("no operator is selected")
    faults, began = 0, time.monotonic()
    with Sweep(backend=given.backend, device=given.device) as sweep:
        for name in names:
            checked, start = sweep.counts["cases checked"], time.monotonic()
            for fault in sweep.operator(name, given.seed, given.most):
                faults += 1
                print("FAULT", fault)
            checked = sweep.counts["cases checked"] - checked
            print(f"{name}: {checked} cases, {time.monotonic() - start:.1f} s", flush=True)
    print(f"{len(sweep.let_through)} of {len(names)} operators were let through")
    for what, count in sorted(sweep.counts.items()):
        print(f"{count:>9,} {what}")
    for name, why in sorted(sweep.declined):
        print(f"{name} declined: {why}")
    print(f"{faults} faults in {time.monotonic() - began:.0f} s")
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
