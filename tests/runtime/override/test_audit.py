"""The audit gives no false all-clear: what is neither served nor exact is listed."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override, values

pytestmark = needs_override
X = values((8, 33))
_numbers = itertools.count()


def listed(call, **options):
    with rr.override(ops="reductions", audit=True, **options) as handle:
        call()
    return {name for _, name in handle.outside}


@pytest.fixture
def library():
    made = []

    def make(namespace, kind="FRAGMENT"):
        made.append(torch.library.Library(namespace, kind))
        return made[-1]

    yield make
    for one in made:
        one._destroy()


def test_what_varies_with_the_device_is_listed():
    half, count = X.bfloat16(), torch.arange(5)
    calls = {
        "silu": lambda: F.silu(X),
        "sqrt": count.sqrt,
        "add": lambda: half + 0.1,
        "sub": lambda: X.sub(X, alpha=0.3),
        "mul": lambda: X.cfloat() * X,
        "div": lambda: X / 3,
        "lerp_": lambda: torch._foreach_lerp_([X.clone()], [X], 0.1),
        "maximum": lambda: torch.maximum(X, -X),
        "arange": lambda: torch.arange(0, 1, 0.1),
        "randn": lambda: torch.randn(3),
        "topk": lambda: X.topk(2),
        "remainder": lambda: X % 0.3,
        "_upsample_bilinear2d_aa": lambda: F.interpolate(
            count.byte().view(1, 1, 1, 5), (1, 3), mode="bilinear", antialias=True
        ),
        "cumsum": lambda: X.cumsum(1),
        "_index_put_impl_": lambda: X.index_put((count,), X[0], accumulate=True),
    }
    expected = {name: call() for name, call in calls.items() if name not in ("randn", "lerp_")}
    with rr.override(ops="reductions", audit=True) as handle:
        for name, call in calls.items():
            before, result = handle.outside, call()
            assert {name for _, name in handle.outside.keys() - before} == {name}
            if name in expected:
                assert_same_bits(result, expected[name], name)
    assert "Random numbers" in handle.report() and "elementwise: silu" in handle.report()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_exact_work_is_not_listed(mode):
    def work():
        count = torch.arange(5)
        count.cumsum(0), count // 2, count * 3 + 1, count.sort()
        y = (X * 0.1 + X / X - 1).T.reshape(-1).half().abs().neg()
        torch.cat([y, y * y]).clone().masked_fill_(torch.tensor(True), 0)[count] = 1.0
        torch.where(X > 0, X, 0).sum().item(), X.sort(stable=True), F.pad(X, (1, 1))

    with mode():
        assert listed(work) == set()


def test_some_groups_are_not_strict_and_are_clean_only_with_an_audit():
    sparse = torch.eye(3).to_sparse()
    for audit in (False, True):
        with rr.use_backend("reference"), rr.override(ops="reductions", audit=audit) as handle:
            X.sum()
            assert handle.reproducible is audit is ("not audited" not in handle.report())
            with pytest.warns(UserWarning, match="norm runs on torch's kernel") as caught:
                sparse.norm(), X.exp()
        assert len(caught) == 1 and not handle.reproducible


def test_a_number_keeps_its_promotion_on_the_way_back_to_torch():
    calls = [
        lambda: torch.tensor(3.0).bfloat16() * 0.1,
        lambda: torch.tensor(3, dtype=torch.uint8) + 300,
        lambda: torch.tensor([3]) * 0.5,
        lambda: torch.tensor([True]) * True,
        lambda: torch.tensor([1.0]) * 0.0,
        lambda: torch.tensor([1.0]) * -0.0,
        lambda: 2 - X.half(),
        lambda: 5 % X,
        lambda: X * 1j,
    ]
    with rr.override(ops="reductions", audit=True):
        results = [call() for call in calls]
    for call, result in zip(calls, results, strict=True):
        assert_same_bits(result, call())


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("key", ["CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd"])
def test_a_users_operator_is_listed(library, key, late):
    name = f"twice{next(_numbers)}"

    def define():
        mine = library("audited")
        mine.define(f"{name}(Tensor x) -> Tensor")
        mine.impl(name, lambda x: torch.from_numpy(x.numpy() * 2), key)

    def call():
        if late:
            define()
        assert torch.equal(getattr(torch.ops.audited, name)(X), X * 2)

    if not late:
        define()
    assert listed(call) == {f"audited::{name}"}


COMPOSITES = {
    "l1_loss": lambda: F.l1_loss(X, -X),
    "kl_div": lambda: F.kl_div(X, X.abs(), reduction="sum"),
    "matmul": lambda: X @ X.T,
    "_fused_rms_norm": lambda: torch._fused_rms_norm(X, [33], None, None)[0],
}


@pytest.mark.parametrize(("key", "late"), [("CPU", False), ("CPU", True), ("AutogradCPU", False)])
@pytest.mark.parametrize("name", COMPOSITES)
@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously")
def test_a_composite_with_a_device_kernel_is_served_or_counted(library, name, key, late):
    """The kernel stands in for one of torch_npu's or torch_musa's."""
    ran, result = [], COMPOSITES[name]()

    def kernel(*args):
        ran.append(name)
        return (result, result) if name == "_fused_rms_norm" else result

    if not late:
        library("aten", "IMPL").impl(name, kernel, key)
    with rr.override(ops="reductions", strict=True, audit=True) as handle:
        if late:
            library("aten", "IMPL").impl(name, kernel, key)
        COMPOSITES[name]()
    if name in ("l1_loss", "kl_div"):
        assert not ran and handle.served
    elif (name, late) == ("matmul", True) and torch.version.cuda:
        # There we watch autocast above autograd, and keep the kernel that takes the call apart.
        assert not ran and [found for _, found in handle.outside] == ["mm"]
    else:
        assert ran and [found for _, found in handle.outside] == [name]


def test_the_fused_loss_of_torch_musa_ends_in_our_mean(library):
    """A stand-in, with the schema of torch_musa 2.7.1."""
    name, aten = "_fused_cross_entropy_loss_2d_forward", library("aten")
    aten.define(
        f"{name}(Tensor self, Tensor target, Tensor? weight=None, int reduction=1, "
        "int ignore_index=-100, float label_smoothing=0.0) -> Tensor"
    )
    aten.impl(name, lambda x, y, weight=None, how=1, *_: x[:, 0] if how == 0 else x[0, 0], "CPU")
    target = torch.tensor([0, -100] * 4)
    with rr.override(ops="reductions", audit=True) as handle:
        loss = getattr(torch.ops.aten, name)(X, target)
    assert_same_bits(loss, rr.mean(X[::2, 0]))
    assert handle.served == {name: 1} and handle.outside == {("softmax", name): 1}


@pytest.mark.parametrize("weight", [None, torch.ones(2).half()])
def test_a_count_of_targets_is_not_held_in_16_bits(weight):
    logits = torch.zeros(65536, 2, dtype=torch.float16, requires_grad=True)
    with rr.override(ops="reductions", strict=True):
        F.cross_entropy(logits, torch.zeros(65536, dtype=torch.long), weight).backward()
    assert (logits.grad.abs() == 2.0**-17).all()


def test_the_list_names_only_operators_that_exist():
    import torch.distributed.fsdp
    import torch.distributed.tensor

    from reduce_runtime._override.audit import exact
    from reduce_runtime._override.operators import Operator

    families = {Operator(name).family for name in torch._C._dispatch_get_all_op_names()}
    families |= {family.removesuffix("_copy") for family in families}
    assert {*exact.ALWAYS, *exact.SOMETIMES, *exact.WRAPPERS} - families == set()


@pytest.mark.parametrize("ops", ["", "sums", ["reductions", 3], [], 5])
def test_unknown_groups_are_refused(ops):
    with pytest.raises((ValueError, TypeError), match="ops must be"):
        rr.override(ops=ops)


def test_an_integer_linspace_is_listed():
    assert listed(lambda: torch.linspace(-7, 10, 52, dtype=torch.long)) == {"linspace"}
