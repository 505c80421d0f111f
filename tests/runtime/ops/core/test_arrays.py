"""NumPy arrays go wherever a tensor does."""

import numpy as np
import pytest
import torch

import reduce_runtime as rr
from helpers import assert_same_bits, values
from reduce_runtime._ops.core.arrays import as_tensor

X = values((6, 35))
CALLS = {
    "sum": lambda x: rr.sum(x, 1),
    "whole": rr.mean,
    "var": lambda x: rr.var_mean(x, 0, where=x > 0),
    "max": lambda x: rr.max(x, 1),
    "max of two": lambda x: rr.max(x, x[0]),
    "norm": lambda x: rr.vector_norm(x=x, ord=3),
    "vecdot": lambda x: rr.vecdot(x, x[0]),
    "custom": lambda x: rr.reduce(PRODUCTS, [x, x[0]], 1),
    "map": lambda x: rr.map(lambda a, b: (a * b, a > b), x, x[0]),
    "softmax": lambda x: rr.softmax(x, 1, where=x[0] > 0),
    "layer_norm": lambda x: rr.functional.layer_norm(x, (35,), x[0], bias=x[1]),
    "cross_entropy": lambda x: rr.functional.cross_entropy(x, rr.argmin(x, 1)),
}
PRODUCTS = rr.Reduction(identity=0, lift=lambda x, y: x * y, combine=lambda a, b: a + b)

pytestmark = pytest.mark.usefixtures("on_the_reference")


def forms(tmp_path):
    array = X.numpy()
    np.save(tmp_path / "x.npy", array)
    records = np.zeros(array.shape, [("tag", "u1"), ("value", "f4")])
    records["value"] = array
    yield from (array, np.asfortranarray(array), array[::-1, ::-1].copy()[::-1, ::-1])
    yield from (array.astype(">f4"), records["value"], np.load(tmp_path / "x.npy", mmap_mode="r"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CALLS)
def test_arrays_give_arrays_with_the_bits_of_tensors(name, tmp_path):
    expected = CALLS[name](X)
    for array in forms(tmp_path):
        results = CALLS[name](array)
        assert type(results) is (np.ndarray if torch.is_tensor(expected) else type(expected))
        tensors = [
            torch.from_numpy(y) for y in (results if isinstance(results, tuple) else [results])
        ]
        assert_same_bits(tensors, expected if isinstance(expected, tuple) else [expected])


def test_nothing_is_copied(tmp_path):
    np.save(tmp_path / "x.npy", X.numpy())
    for array in (
        X.numpy().T[::2],
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        np.broadcast_to(1.0, 9),
    ):
        assert as_tensor(array).data_ptr() == array.ctypes.data


def test_beside_a_tensor_the_result_is_a_tensor():
    x = X.clone().requires_grad_()
    assert rr.sum(x, 1, where=X.numpy() > 0).requires_grad
    assert_same_bits(rr.max(X, np.array(1)), rr.max(X, 1))


def test_an_array_as_out_is_written_and_returned():
    out = np.zeros((6, 2), np.float32)
    column = out[:, 1]
    assert rr.sum(X.numpy(), 1, out=column) is column
    assert out[:, 1].tolist() == rr.sum(X, 1).tolist() and not out[:, 0].any()


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.zeros(7, np.float32), r"shape \(7,\), but must have \(6,\)"),
        (np.zeros(6, np.float32)[::-1], "negative stride"),
        (np.frombuffer(bytes(24), np.float32), "writable"),
    ],
)
def test_an_out_that_cannot_be_written_is_left_alone(out, message):
    with pytest.raises(RuntimeError, match=message):
        rr.sum(X.numpy(), 1, out=out)
    assert not out.any()


@pytest.mark.parametrize("mean", [np.frombuffer(bytes(24)), np.zeros(3)[::-1], np.zeros(3, ">f8")])
def test_running_statistics_that_cannot_be_written_are_only_read(mean):
    x, variance = np.arange(6.0).reshape(2, 3), np.ones(3)
    assert (rr.functional.batch_norm(x, mean, variance, eps=0) == x).all()
    with pytest.raises(RuntimeError, match="must be writable"):
        rr.functional.batch_norm(x, mean, variance, training=True)
    assert not mean.any() and (variance == 1).all()


def test_arrays_that_are_not_plain_numbers_are_refused():
    with pytest.raises(TypeError, match="would lose its mask"):
        rr.sum(np.ma.masked_less(X.numpy(), 0))
    with pytest.raises(TypeError, match="not <U1"):
        rr.sum(np.array(["a"]))


def test_numpys_ddof_and_dtypes():
    x = np.arange(12, dtype=np.float32).reshape(3, 4) ** 2
    for name in ("var", "std"):
        found = getattr(rr, name)(x, axis=1, ddof=0, dtype=np.float64)
        assert found.dtype == np.float64
        np.testing.assert_allclose(found, getattr(np, name)(x, axis=1, dtype=np.float64), 1e-14)
    assert rr.sum(x, dtype=np.dtype("int16")).dtype == np.int16
    assert rr.Accumulator("var", None, ddof=2).update(x).result() == rr.var(x, correction=2)
    assert rr.scan("var", x, 1, ddof=0)[0, 0] == 0
    with pytest.raises(TypeError, match="only one of correction and ddof"):
        rr.var(x, correction=1, ddof=1)
    with pytest.raises(TypeError, match="numbers or bools"):
        rr.sum(x, dtype=np.str_)
