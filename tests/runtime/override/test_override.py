"""rr.override: torch's spellings give our bits, and whatever does not is reported."""

import contextvars
import multiprocessing.spawn
import sys
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override, values
from reduce_runtime import _cache

pytestmark = [
    needs_override,
    pytest.mark.usefixtures("on_the_reference"),
    pytest.mark.filterwarnings("ignore:.* runs on torch's kernel"),
]

B = 2.0**24
#: Its sum is 4 in our order, and not in torch's.
WITNESS = torch.tensor([1, B, 1, 1, -B, 1, 1])


def test_the_witness_tells_torch_from_us():
    assert WITNESS.sum() != 4 == rr.sum(WITNESS)


def same_call(name, *args, **kwargs):
    theirs = getattr(torch.linalg if name in ("vector_norm", "vecdot") else torch, name)
    return (
        lambda x, **out: theirs(x, *args, **kwargs, **out),
        lambda x: getattr(rr, name)(x, *args, **kwargs),
    )


WITH_OUT = {
    **{
        name: same_call(name, dim=1, keepdim=True)
        for name in (
            *("sum", "mean", "prod", "nansum", "nanmean", "logsumexp", "var", "std", "any", "all"),
            *("amax", "amin", "aminmax", "max", "min", "argmax", "argmin", "vector_norm"),
        )
    },
    **{f"whole {name}": same_call(name) for name in ("max", "min", "any", "all", "vector_norm")},
    "any of dims": same_call("any", dim=(0, 1)),
    "biased std": same_call("std", 0, False),
    "norm": (partial(torch.ops.aten.norm, p=3, dim=[0]), partial(rr.vector_norm, ord=3, dim=0)),
    "dot": (
        lambda x, **out: torch.dot(x[0], x[1], **out),
        lambda x: rr.vecdot(x[0].conj(), x[1]),
    ),
    "vdot": (lambda x, **out: torch.vdot(x[0], x[1], **out), lambda x: rr.vecdot(x[0], x[1])),
    "vecdot": (lambda x, **out: torch.linalg.vecdot(x, x[0], **out), lambda x: rr.vecdot(x, x[0])),
}
SPELLINGS = {
    **WITH_OUT,
    **{
        f"whole {name}": same_call(name)
        for name in ("sum", "mean", "prod", "nansum", "nanmean", "var", "std_mean", "argmax")
    },
    "count_nonzero": same_call("count_nonzero", 1),
    "var_mean": same_call("var_mean", (0, 1), correction=0.5),
    "method": (lambda x: x.sum(1), lambda x: rr.sum(x, 1)),
    "x.norm": (lambda x: x.norm(), rr.vector_norm),
    "x.norm(1, 0)": (lambda x: x.norm(1, 0), lambda x: rr.vector_norm(x, 1, 0)),
    "linalg.norm": (torch.linalg.norm, rr.vector_norm),
    "matrix_norm": (torch.linalg.matrix_norm, rr.vector_norm),
    "dist": (lambda x: torch.dist(x[0], x[1]), lambda x: rr.vector_norm(x[0] - x[1])),
    "special": (lambda x: torch.special.logsumexp(x, 0), lambda x: rr.logsumexp(x, 0)),
    "trace": (torch.trace, lambda x: rr.sum(x.diagonal())),
    "matmul of vectors": (lambda x: x[0] @ x[1], lambda x: rr.vecdot(x[0].conj(), x[1])),
    "sum_to_size": (lambda x: x.sum_to_size(1, 131), lambda x: rr.sum(x, 0, True)),
    "foreach": (lambda x: torch._foreach_norm(list(x)), lambda x: rr.vector_norm(x, 2, 1).unbind()),
}
REAL_ONLY = ("max", "min", "nansum", "nanmean")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_spelling_gives_its_functions_bits(dtype, mode):
    x = values((37, 131), dtype)
    names = [n for n in SPELLINGS if not (dtype.is_complex and any(o in n for o in REAL_ONLY))]
    if dtype == torch.bfloat16 and torch.__version__ < "2.13":
        names.remove("trace")  # torch refuses it, so the override does too
    expected = {name: SPELLINGS[name][1](x) for name in names}
    with rr.override(ops="reductions", strict=True) as handle, mode():
        for name in names:
            before = sum(handle.served.values())
            actual = SPELLINGS[name][0](x)
            assert sum(handle.served.values()) > before, name
            assert_same_bits(actual, expected[name], name)


def test_out_forms():
    x = values((37, 131))
    expected = {name: ours(x) for name, (_, ours) in WITH_OUT.items()}
    with rr.override(ops="reductions", strict=True) as handle:
        for name, want in expected.items():
            before = sum(handle.served.values())
            single = isinstance(want, torch.Tensor)
            out = want.new_empty(0) if single else tuple(map(torch.empty_like, want))
            WITH_OUT[name][0](x, out=out)
            assert sum(handle.served.values()) == before + 1, name
            assert_same_bits(out, want, name)


def test_gradients_agree_with_stock_torch():
    def gradients():
        for name, (spelling, _) in SPELLINGS.items():
            x = (values((37, 131), torch.float64).tanh() + 1.1).requires_grad_()
            result = spelling(x)
            result = result if isinstance(result, torch.Tensor) else result[0]
            if result.requires_grad and name != "aminmax":
                yield name, torch.autograd.grad(result.sum(), x)[0]

    expected = dict(gradients())
    with rr.override(ops="reductions", strict=True):
        assert_close(dict(gradients()), expected)


def test_a_complex_infinity_norm_keeps_its_gradient():
    x = values((300, 3), torch.complex64).requires_grad_()
    (expected,) = torch.autograd.grad(x.norm(torch.inf, 1), x, torch.ones(300))
    with rr.override(ops="reductions") as handle:
        (actual,) = torch.autograd.grad(x.norm(torch.inf, 1), x, torch.ones(300))
    assert_close(actual, expected)
    assert [name for name, _ in handle.passed_on] == ["linalg_vector_norm"]


def test_the_sum_for_a_broadcast_is_ours():
    bias, g = torch.zeros(131, requires_grad=True), values((300, 131))
    with rr.override(ops="reductions", strict=True):
        (torch.zeros(300, 131) + bias).backward(g)
    assert_same_bits(bias.grad, rr.sum(g, 0))


def test_vmap_keeps_the_bits():
    x = values((3, 37, 131), torch.bfloat16)
    for name in ("sum", "var", "nanmean", "x.norm", "logsumexp", "dot", "vecdot"):
        theirs, ours = SPELLINGS[name]
        with rr.override(ops="reductions", strict=True):
            actual = torch.vmap(theirs)(x)
        assert_same_bits(actual, torch.stack([ours(sample) for sample in x]), name)


def test_a_subclass_is_served():
    class Tagged(torch.Tensor):
        pass

    with rr.override(ops="reductions", strict=True):
        total = WITNESS.as_subclass(Tagged).sum()
    assert type(total) is Tagged and total == 4


def losses():
    x, y = values((41, 53)), values((41, 53), seed=1)
    classes = torch.arange(41) * 7 % 53
    yield from (partial(f, x, y) for f in (F.mse_loss, F.l1_loss, F.smooth_l1_loss))
    yield partial(F.huber_loss, x, y, delta=0.3)
    yield partial(F.binary_cross_entropy, x.sigmoid(), y.sigmoid(), y.abs())
    yield partial(F.binary_cross_entropy_with_logits, x, y.sigmoid())
    yield partial(F.soft_margin_loss, x.tanh(), y.sign())
    yield partial(F.kl_div, x, y.sigmoid())
    yield partial(F.poisson_nll_loss, x.tanh(), y.abs())
    yield partial(F.hinge_embedding_loss, x, y.sign())
    yield partial(F.cross_entropy, x, classes)
    yield partial(F.nll_loss, x[0], classes[1])
    yield partial(F.nll_loss, x.view(1, 41, 53, 1), torch.arange(53).view(1, 53, 1) % 41)
    yield partial(F.multi_margin_loss, x, classes)
    yield partial(
        F.multilabel_margin_loss,
        x,
        classes[:, None] - torch.arange(53).clamp(max=1) * (classes[:, None] + 1),
    )


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_loss_ends_in_our_sum_or_mean(reduction):
    for loss in losses():
        each, stock = loss(reduction="none"), loss(reduction=reduction)
        with rr.override(ops="reductions", strict=True):
            assert_same_bits(loss(reduction="none"), each)
            actual = loss(reduction=reduction)
        assert_same_bits(actual, getattr(rr, reduction)(each), loss.func.__name__)
        assert_close(actual, stock)


@pytest.mark.parametrize("weight", [None, values((5,)).abs()])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_ignored_targets_do_not_move_a_loss(weight, reduction):
    scores, targets = values((99, 5)), torch.arange(99) % 5

    def loss(left, right):
        x = scores.clone().requires_grad_()
        padded = F.pad(x, (0, 0, left, right)), F.pad(targets, (left, right), value=-100)
        total = F.nll_loss(*padded, weight, reduction=reduction)
        return total, *torch.autograd.grad(total, x)

    stock = loss(3, 4)
    with rr.override(ops="reductions", strict=True):
        first, *others = (loss(*padding) for padding in [(0, 0), (1, 0), (7, 2), (30, 99)])
        x = scores.clone().requires_grad_()
        padded = F.pad(x, (0, 0, 7, 0))[None], F.pad(targets, (7, 0), value=-100)[None]
        (total,) = torch.vmap(partial(F.nll_loss, weight=weight, reduction=reduction))(*padded)
        assert_close(torch.autograd.grad(total, x)[0], first[1])
    assert_same_bits(total, first[0])
    assert_close(first, stock)
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("foreach", [False, True])
def test_gradient_clipping(foreach):
    grads = [values((61, 47), seed=seed) for seed in range(9)]
    parameters = [torch.nn.Parameter(torch.zeros(47, 61).T) for _ in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad.T.contiguous().T
    with rr.override(ops="reductions", strict=True):
        norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=foreach)
    assert_same_bits(norm, rr.vector_norm(torch.stack([rr.vector_norm(g) for g in grads])))


def test_what_is_not_served_goes_to_torch_and_is_counted():
    sparse = torch.eye(3).to_sparse()
    with rr.override(ops="reductions") as handle:
        assert sparse.norm(1) == 3
        WITNESS.sum(), WITNESS.sum(0), WITNESS.mean()
    assert handle.served == {"sum": 2, "mean": 1}
    (((name, why), count),) = handle.passed_on.items()
    assert (name, count) == ("norm", 1) and "sparse" in why
    assert f"1  norm: {why}" in handle.report() and "not audited" in handle.report()


def test_a_device_with_no_backend_is_counted(monkeypatch):
    from reduce_runtime._override.dispatch import calling, install

    # The others only show that their dispatch keys can be registered.
    monkeypatch.setattr(install, "device_keys", lambda: ["CPU", "CUDA", "MPS", "PrivateUse1"])
    _cache.clear()
    monkeypatch.setattr(calling, "backend_for", lambda device: None)
    with rr.override(ops="reductions", audit=True) as handle:
        total = contextvars.Context().run(WITNESS.sum)  # outside use_backend
    _cache.clear()
    assert total == WITNESS.sum()
    assert handle.passed_on == {("sum", "no backend serves cpu tensors"): 1}


def test_strict_raises_and_leaves_out_alone(monkeypatch):
    (reference,) = (backend for backend in rr.backends() if backend.name == "reference")
    monkeypatch.setattr(reference, "dtypes", {torch.float32})
    x, out = torch.ones(3, 1234, dtype=torch.float64), torch.zeros(3, dtype=torch.float64)
    with (
        rr.override(ops="reductions", strict=True),
        pytest.raises(rr.BackendError, match=r"no torch\.float64"),
    ):
        torch.sum(x, 1, out=out)
    assert not out.any()
    with rr.override(ops="reductions") as handle:
        torch.sum(x, 1, out=out)
    assert out.tolist() == [1234] * 3 and len(handle.passed_on) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_a_wrong_call_gets_torchs_own_error(strict):
    wrong = [
        lambda: WITNESS.sum(3),
        lambda: WITNESS.long().mean(),
        lambda: WITNESS[:0].max(),
        lambda: WITNESS.bool().argmax(),
        lambda: WITNESS.cfloat().nansum(),
        lambda: WITNESS.dot(WITNESS[:1]),
        lambda: torch.linalg.vecdot(WITNESS, WITNESS.double()),
        lambda: F.nll_loss(torch.zeros(1, 2), torch.tensor([5])),
    ]
    for call in wrong:
        with pytest.raises((RuntimeError, IndexError)) as stock:
            call()
        with (
            rr.override(ops="reductions", strict=strict) as handle,
            pytest.raises(stock.type) as ours,
        ):
            call()
        assert str(ours.value) == str(stock.value) and not handle.passed_on


def test_audit_lists_what_is_not_ours():
    x = values((1, 2, 4, 4)).requires_grad_()

    def program():
        y = F.scaled_dot_product_attention(x, x, x) @ x
        y = F.layer_norm(F.conv2d(y, torch.ones(2, 2, 1, 1)), (4,)).softmax(0).cumsum(1)
        y = y.flatten().scatter_add(0, torch.tensor([0, 0]), torch.ones(2))
        y[torch.tensor([0])] = 1.0
        return y, *torch.autograd.grad(y.sum(), x)

    with rr.override(ops="reductions") as plain:
        expected = program()
        with rr.override(ops="reductions", audit=True) as handle:
            assert_same_bits(program(), expected)
    kinds = {"matmul", "attention", "convolution", "fused norm", "softmax", "cumsum", "scatter"}
    assert {kind for kind, _ in handle.outside} == kinds and not plain.outside
    assert handle.outside["softmax", "_softmax"] == 1 and "cumsum: cumsum" in handle.report()


def test_overrides_nest_and_end_in_any_order():
    outer = rr.override(ops="reductions")
    try:
        with rr.override(ops="reductions") as inner:
            WITNESS.sum()
            outer.remove()
            assert WITNESS.sum().item() == 4
    finally:
        outer.remove()
    assert WITNESS.sum() != 4
    assert (outer.served, inner.served) == ({"sum": 1}, {"sum": 2})


def test_it_is_undone_completely():
    def tables():
        names = torch._C._dispatch_get_all_op_names()
        return {
            name: torch._C._dispatch_dump(name)
            for name in names
            if name.startswith(("aten", "c10d"))
        }

    rr.override(ops="reductions").remove()  # its imports register kernels of their own
    before = tables()
    with pytest.raises(KeyError), rr.override(ops="reductions", audit=True):
        assert tables() != before
        raise KeyError
    assert tables() == before


def test_the_functions_that_it_wraps_are_put_back():
    def functions():
        return (
            torch.set_flush_denormal,
            torch.set_autocast_enabled,
            torch.clear_autocast_cache,
            torch.autocast.__enter__,
            sys.modules["torch.optim.nadam"]._multi_tensor_nadam,
            torch.distributed.ProcessGroup._end_coalescing,
            torch.autograd._engine_run_backward,
            torch._dynamo.eval_frame._callback_from_stance,
            multiprocessing.spawn.get_preparation_data,
        )

    handle = rr.override(ops="elementwise, collectives")
    during = functions()
    handle.remove()
    assert [f.__wrapped__ for f in during] == list(functions())


def test_other_threads_are_covered():
    totals = []
    with rr.override(ops="reductions"):
        thread = threading.Thread(target=lambda: totals.append(WITNESS.sum()))
        thread.start()
        thread.join()
    assert totals == [4]


def test_a_backend_that_uses_torchs_reductions_does_not_recurse(monkeypatch):
    (reference,) = (backend for backend in rr.backends() if backend.name == "reference")
    prepare, seen = reference.prepare, []
    monkeypatch.setattr(reference, "prepare", lambda it: seen.append(WITNESS.sum()) or prepare(it))
    with rr.override(ops="reductions") as handle:
        torch.ones(4321).sum()
    assert handle.served == {"sum": 1} and seen == [WITNESS.sum()]


def test_compiled_functions_run_eagerly_meanwhile():
    graphs = []

    def bypassing(graph, inputs):
        """As inductor does, it never calls aten's sum."""
        graphs.append(graph)
        return lambda x: (x.cumsum(0)[-1] + 100,)

    torch.compiler.reset()
    earlier = torch.compile(lambda x: x.sum(), backend=bypassing, fullgraph=True)
    assert earlier(WITNESS) > 100
    with rr.override(ops="reductions", strict=True):
        assert earlier(WITNESS) == 4
        assert torch.compile(lambda x: x.sum(0), backend=bypassing, fullgraph=True)(WITNESS) == 4
    assert earlier(WITNESS) > 100 and len(graphs) == 1


@pytest.mark.parametrize("compiled_earlier", [False, True])
def test_a_program_that_turns_the_compiler_back_on_is_reported(compiled_earlier):
    torch.compiler.reset()
    function = torch.compile(lambda x: x.sum(), backend="eager")
    if compiled_earlier:
        function(WITNESS)
    with rr.override(ops="reductions") as handle, torch.compiler.set_stance("default"):
        function(WITNESS)
    assert [name for name, _ in handle.passed_on] == ["torch.compile"]
    with rr.override(ops="reductions", strict=True), torch.compiler.set_stance("default"):
        with pytest.raises(rr.BackendError, match=r"torch\.compile"):
            function(WITNESS)
        assert WITNESS.sum() == 4


@pytest.mark.parametrize("strict", [False, True])
def test_export_works_meanwhile(strict):
    if strict and torch.__version__ < "2.10":
        pytest.skip("this torch cannot export strictly while it is forced to run eagerly")

    class Model(torch.nn.Module):
        def forward(self, x):
            return x.sum(), torch.linalg.vecdot(x, torch.ones_like(x))

    with rr.override(ops="reductions", strict=True):
        program = torch.export.export(Model(), (WITNESS,), strict=strict)
        assert program.module()(WITNESS) == (4, 4)


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.delattr(torch.library, "get_kernel")
    with pytest.raises(RuntimeError, match=r"needs torch 2\.9"):
        rr.override(ops="reductions")
