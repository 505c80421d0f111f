"""Autocast under the override, on the CPU. `test_devices.py` holds the devices to the same bits."""

import gc
import re
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override, values

pytestmark = [needs_override, pytest.mark.usefixtures("on_the_reference")]
WIDE = values((4, 4))
NARROW = WIDE.bfloat16()


@pytest.fixture(scope="module", autouse=True)
def _override():
    with rr.override(ops="reductions, softmax, matmul"):
        yield


def autocast(**options):
    return torch.autocast("cpu", torch.bfloat16, **options)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the table has the lists of torch 2.13")
@pytest.mark.parametrize(
    ("macro", "ours"),
    [
        ("LOWER_PRECISION_FP", "_LOWER"),
        ("FP32", "_FLOAT32"),
        ("FP32_SET_OPT_DTYPE", "_FLOAT32_RESULT"),
        ("PROMOTE", "_WIDEST"),
    ],
)
def test_the_table_has_cudas_lists(macro, ours):
    from reduce_runtime._override.dispatch import autocast as table

    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    listed = header.partition(f"#define AT_FORALL_{macro}(_)")[2].partition("\n\n")[0]
    theirs = set(re.findall(r"_\((\w+)", listed))
    assert theirs and theirs <= getattr(table, ours)
    absent = {name for name in getattr(table, ours) if not hasattr(torch.ops.aten, name)}
    assert absent <= ({"cholesky", "qr"} if torch.__version__ >= "2.14" else set())  # since dropped


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (lambda: torch.mv(WIDE, NARROW[0]), torch.bfloat16),
        (lambda: torch.linalg.multi_dot([WIDE, NARROW, WIDE]), torch.bfloat16),
        (lambda: F.conv1d(NARROW, WIDE[..., None], padding="same"), torch.bfloat16),
        (lambda: WIDE.double() @ WIDE.double(), torch.float64),
        (lambda: torch.mm(WIDE, WIDE, out=torch.empty(0)), torch.float32),
        (lambda: F.layer_norm(NARROW, (4,)), torch.float32),
        (lambda: NARROW**2, torch.float32),
        (lambda: NARROW.clone().exp_(), torch.bfloat16),
        (lambda: NARROW.softmax(1), torch.float32),
        (lambda: NARROW.softmax(1, torch.float16), torch.float16),
        (lambda: NARROW.sum(dtype=torch.bfloat16), torch.bfloat16),
        (lambda: torch.arange(3).sum(), torch.int64),
        (lambda: torch.dot(NARROW[0], WIDE[0]), torch.float32),
        (lambda: torch.dot(NARROW[0], NARROW[0]), torch.bfloat16),
        (lambda: F.pad(NARROW, (1, 1), "reflect"), torch.bfloat16),
        (lambda: NARROW.quantile(0.5), torch.float32),
        (lambda: F.binary_cross_entropy(NARROW * 0, WIDE * 0), torch.float32),
        (lambda: F.cross_entropy(NARROW, torch.arange(4), WIDE[0].abs()), torch.float32),
    ],
)
def test_results_have_the_dtypes_of_the_table(call, dtype):
    with autocast():
        assert call().dtype is dtype


def test_torch_func_casts_as_eager_code_does():
    def layer(x):
        return F.linear(x, WIDE).softmax(-1)

    x = WIDE.clone().requires_grad_()
    with autocast():
        expected, batched, (y, pullback) = layer(x), torch.vmap(layer)(x), torch.func.vjp(layer, x)
    assert_same_bits([batched, y], [expected] * 2)
    assert_same_bits(pullback(WIDE), torch.autograd.grad(expected, x, WIDE))


@pytest.mark.parametrize("cached", [True, False])
def test_the_gradients_of_a_cached_weight_add_up_in_16_bits(cached):
    weight, rows = WIDE.clone().requires_grad_(), [NARROW[0], NARROW[1] / 64]
    with autocast(cache_enabled=cached):
        with torch.no_grad():
            F.linear(rows[0], weight)
        with torch.inference_mode():
            F.linear(rows[0], weight)
        loss = F.linear(rows[0], weight).sum() + torch.mv(weight, rows[1]).sum()
    loss.backward()
    narrow, wide = (rows[0] + rows[1]).float(), rows[0].float() + rows[1].float()
    assert not torch.equal(narrow, wide)
    assert_same_bits(weight.grad[0], narrow if cached else wide)


def test_the_cache_ends_with_the_outermost_block():
    weight = torch.ones(4, 4, requires_grad=True)
    with torch.no_grad():
        with autocast():
            with autocast():
                before = NARROW @ weight
            weight *= 2
            assert_same_bits(NARROW @ weight, before)
        with autocast():
            assert_same_bits(NARROW @ weight, before * 2)
    alive = weakref.ref(weight)
    del weight
    gc.collect()
    assert alive() is None


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torchscript_still_compiles_autocast():
    def product(x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return torch.mm(x, x)

    assert torch.jit.script(product)(WIDE).dtype is torch.bfloat16
