"""torch's own samples, under the override and against the list of exact operators.

One float32 sample of each served operator runs by default, and with OPINFO=all every one does.
"""

import os
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override

pytestmark = needs_override
EVERYTHING = os.environ.get("OPINFO") == "all"
#: torch.nn.functional's names for what aten calls otherwise.
OTHER_NAMES = {"cross_entropy", "logsigmoid", "nll_loss", "instance_norm", "embedding", "einsum"}
OTHER_NAMES |= {"max_pool2d", "interpolate", "pad", "unfold", "gather", "index_select", "celu"}


@pytest.fixture(scope="module")
def operators():
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

        torch.backends.__allow_nonbracketed_mutation_flag = True  # the import forbids that
        yield [(op.name.removeprefix("nn.functional.").replace(".", "_"), op) for op in op_db]


def served_names():
    from reduce_runtime._override.ledger import GROUPS
    from reduce_runtime._override.routes import routes_of

    return {key.split(".")[0] for key in routes_of(GROUPS)} | OTHER_NAMES


def samples(op, dtype, most):
    if dtype not in op.supported_dtypes("cpu"):
        return []
    grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    found = list(op.sample_inputs("cpu", dtype, requires_grad=grad and dtype.is_floating_point))
    return found if EVERYTHING else found[len(found) // (most + 1) :: len(found) // most + 1]


def run(op, sample, convert=lambda x: x):
    """The results, and the gradients of the arguments."""
    torch.manual_seed(0)
    first, args, kwargs = given = tree_map_only(
        torch.Tensor,
        lambda x: convert(x.detach().clone()).requires_grad_(x.requires_grad),
        (sample.input, sample.args, sample.kwargs),
    )
    results = [y for y in tree_leaves(op(first, *args, **kwargs)) if isinstance(y, torch.Tensor)]
    inputs = [x for x in tree_leaves(given) if getattr(x, "requires_grad", False)]
    outputs = [y for y in results if y.requires_grad]
    seeds = [(torch.arange(y.numel()) % 7 - 2).view(y.shape).to(y.dtype) for y in outputs]
    if not outputs:
        return results, []
    return results, torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)


def widened(x):
    return x.double() if x.dtype == torch.float32 else x


def layout(x):
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    return x.dtype, x.shape, x.numel() and strides


def close(ours, theirs):
    for x, y in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        share = 1e-4 * (y.is_floating_point() or y.is_complex())
        margin = share * max([0.1, *y.abs().nan_to_num(0, 0).flatten().tolist()]) if share else 0
        if not torch.allclose(x.to(y.dtype), y, share, margin, equal_nan=True):
            return False
    return True


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_served_operators_agree_with_torch(operators):
    served = served_names()
    chosen = [op for name, op in operators if name in served]
    cases = [(op, sample) for op in chosen for sample in samples(op, torch.float32, 1)]
    with (
        rr.use_backend("cpu" if EVERYTHING else "reference"),
        rr.override(ops="all", strict=False) as handle,
    ):
        actual = [run(*case) for case in cases]
    wrong = []
    for (op, sample), ours in zip(cases, actual, strict=True):
        theirs = run(op, sample)
        # Where torch's float32 is itself far off, its float64 decides.
        agrees = close(ours, theirs) or close(ours, run(op, sample, widened))
        if not agrees or list(map(layout, ours[0])) != list(map(layout, theirs[0])):
            wrong.append(f"{op.full_name}: {sample.summary()}")
    assert not wrong, "\n".join(wrong)
    assert len(handle.served) > 100
    # An output_padding as large as the stride, which takes a dilation to be allowed.
    assert {name for name, _ in handle.passed_on} <= {"conv_transpose1d", "conv_transpose2d"}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_wrong_calls_get_torchs_errors(operators):
    def errors():
        for op, wrong in calls:
            try:
                op(wrong.input, *wrong.args, **wrong.kwargs)
                yield op.name, None
            except Exception as error:
                yield op.name, type(error), str(error)

    served = served_names()
    chosen = [op for name, op in operators if name in served and op.error_inputs_func]
    calls = [(op, wrong.sample_input) for op in chosen for wrong in op.error_inputs("cpu")]
    expected = list(errors())
    with rr.use_backend("reference"), rr.override(ops="all", strict=False):
        assert list(errors()) == expected
    assert len(calls) > 100


def is_exact(op, sample):
    """Whether float64 gives what float32 does: a copy, a choice, or one rounding."""
    narrow = run(op, sample)[0]
    wide = run(op, sample, widened)[0]
    try:
        for x, y in zip(narrow, wide, strict=True):
            assert_same_bits(x.detach().nan_to_num(), y.detach().to(x.dtype).nan_to_num())
    except AssertionError:
        return False
    return True


def test_the_listed_operators_are_exact(operators):
    from reduce_runtime._override import exact

    # Memory that was never written, and results that depend on the dtype by definition.
    untestable = ("empty", "resize", "nextafter", "nan_to_num", "view_as_", "as_strided")
    listed = {*exact.ALWAYS, *exact.SOMETIMES}
    checked, inexact = set(), set()
    with rr.override(ops="collectives", strict=False, audit=True) as handle:
        for name, op in operators:
            if name in listed and not any(word in name for word in untestable):
                for sample in samples(op, torch.float32, 3):
                    before = sum(handle.outside.values())
                    op(sample.input, *sample.args, **sample.kwargs)
                    if sum(handle.outside.values()) == before:
                        (checked if is_exact(op, sample) else inexact).add(name)
    assert not inexact and len(checked) > 80
    addcmul = dict(operators)["addcmul"]
    assert not all(is_exact(addcmul, sample) for sample in samples(addcmul, torch.float32, 9))
