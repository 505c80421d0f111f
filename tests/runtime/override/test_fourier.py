"""Fourier transforms and complex functions under the override, beside torch's in float64."""

import math

import numpy as np
import pytest
import torch
from torch import fft

import reduce_runtime as rr
from helpers import assert_same_bits, needs_override
from reduce_runtime._override.audit.ledger import with_serving
from reduce_runtime._override.routes import roots

pytestmark = needs_override


@pytest.fixture(scope="module", autouse=True)
def handle():
    with rr.use_backend("reference"), rr.override() as handle:
        yield handle


def stock(function, *args, **kwargs):
    return with_serving(True, function, *args, **kwargs)


def noise(*shape, dtype=torch.complex64):
    parts = torch.from_numpy(np.random.default_rng(shape).normal(size=(2, *shape)))
    return (torch.complex(*parts) if dtype.is_complex else parts[0]).to(dtype)


def widened(x):
    return x.detach().to(torch.complex128 if x.is_complex() else torch.float64)


def assert_close(ours, exact, ulps=4):
    ours, exact = (np.asarray(x.resolve_conj() if torch.is_tensor(x) else x) for x in (ours, exact))
    assert ours.shape == exact.shape
    assert abs(ours - exact).max() <= ulps * np.finfo(ours.dtype).eps * abs(exact).max()


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("n", [1, 2, 3, 32, 45, 199, 211, 400, 422, 633, 2310])
def test_every_kind_of_length(n, dtype):
    z = noise(2, n, dtype=dtype)
    for name, x in [("fft", z), ("ifft", z), ("fft", z.real), ("rfft", z.real), ("irfft", z)]:
        exact = stock(getattr(fft, name), widened(x), n)
        assert_close(getattr(fft, name)(x, n), exact, 4 if dtype is torch.complex64 else 6)


@pytest.mark.parametrize("norm", ["forward", "backward", "ortho"])
@pytest.mark.parametrize("name", ["fftn", "rfftn", "irfftn", "hfftn", "ihfftn"])
def test_several_dims_with_gradients(name, norm):
    def run(x):
        y = getattr(fft, name)(x.requires_grad_().conj(), (6, 5), (2, 0), norm)
        return y.detach(), *torch.autograd.grad(y, x, noise(*y.shape, dtype=y.dtype))

    x = noise(4, 3, 7, dtype=torch.float32 if name in ("rfftn", "ihfftn") else torch.complex64)
    for ours, exact in zip(run(x), stock(run, widened(x)), strict=True):
        assert_close(ours, exact)


@pytest.mark.parametrize("n", [45, 100, 211])
def test_a_signal_has_its_bits_in_any_batch_and_layout(n):
    z = noise(3, n)
    z[0, 1] = math.nan
    for function, x in [(fft.fft, z), (fft.rfft, z.real), (fft.irfft, z)]:
        alone = function(x[1].clone(), n)
        assert torch.equal(function(x, n)[1], alone)
        assert torch.equal(function(x.T.contiguous(), n, 0)[:, 1], alone)


@pytest.mark.parametrize("n", [45, 100, 211, 422])
def test_a_real_signal_has_an_exactly_symmetric_spectrum(n):
    spectrum = fft.fft(noise(n, dtype=torch.float32))
    assert torch.equal(spectrum, spectrum.flip(0).roll(1).conj())


def test_a_spectrogram_returns_to_its_waveform():
    x, window = noise(2, 200, dtype=torch.float32).requires_grad_(), torch.kaiser_window(32)
    z = torch.stft(x, 32, window=window, return_complex=True)
    y = torch.istft(torch.polar(z.abs(), z.angle()), 32, window=window, length=200)
    y.sum().backward()
    assert torch.allclose(y, x, atol=1e-5)
    assert torch.allclose(x.grad, torch.ones(()), atol=1e-4)


def test_wrong_calls_raise():
    with pytest.raises(RuntimeError, match="data points"):
        fft.rfft(torch.ones(4), 0)
    with pytest.raises(RuntimeError, match="dtype"):
        fft.rfft(torch.ones(4, dtype=torch.bfloat16))
    with pytest.raises(RuntimeError, match="exceeds"):
        torch.ops.aten._fft_c2r(noise(3), [0], 0, 40)
    with pytest.raises(rr.BackendError, match="complex numbers"):
        noise(3).sin()


def test_the_tables_are_bounded(monkeypatch):
    monkeypatch.setattr(roots, "_kept", {})
    monkeypatch.setattr(roots, "_MOST_KEPT_BYTES", 4000)
    for n in range(8, 33):
        fft.fft(noise(n))
        assert sum(x.nbytes for x in roots._kept.values()) <= 4000


COMPLEX = {
    **{
        name: getattr(torch, name)
        for name in ["abs", "angle", "sgn", "reciprocal", "exp", "log", "sqrt"]
    },
    "div": lambda z: z / z.flip(0).conj(),
    "div by reals": lambda z: z / z.real + z / 3 + 2j / z + (1 - z) / (1 + 2j),
    "in place": lambda z: z.clone().div_(z.flip(0)).mul_(0.1).exp_(),
    "powers": lambda z: z**2 + z**3 + z**-2 + z**0.5 + z**1.5 + 2**z,
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_functions_with_gradients(name):
    def run(z):
        y = COMPLEX[name](z.requires_grad_())
        return y.detach(), *torch.autograd.grad(y, z, noise(41, dtype=y.dtype)[1:])

    z = noise(40)
    for ours, exact in zip(run(z), stock(run, widened(z)), strict=True):
        assert_close(ours, exact, 8)


@pytest.mark.parametrize("function", [torch.exp, torch.log, torch.sqrt])
def test_second_and_forward_derivatives_also_on_the_real_axis(function):
    def hessian(x):
        return torch.func.hessian(lambda x: (function(torch.complex(*x)) * (1 + 2j)).real.sum())(x)

    x = torch.tensor([[0.5, -2.0, 3.0], [0.0, 1.0, -0.25]])
    assert_close(hessian(x), stock(hessian, x.double()))


@pytest.mark.parametrize("name", ["abs", "angle", "sgn", "reciprocal", "exp", "log", "sqrt", "div"])
def test_complex_functions_keep_the_whole_range(name):
    parts = [0.0, -0.0, 1.0, -2.0, 89.0, 1e-42, -1e-30, 1e30, 3e38, -3e38]
    z = torch.tensor([complex(a, b) for a in parts for b in parts])
    args = (z[:, None], z) if name == "div" else (z,)
    ours = getattr(torch, name)(*args)
    exact = stock(getattr(torch, name), *map(widened, args))
    held = exact.to(ours.dtype).isfinite()
    ours, exact = ours[held].numpy(), exact[held].numpy()
    assert (abs(ours - exact) <= 5e-7 * abs(exact) + 3e-45).all()


def test_a_real_divisor_divides_each_part():
    z = noise(40)
    assert_same_bits((z / z.imag).real, z.real / z.imag)
