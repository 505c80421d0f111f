"""A call seen before takes a shortcut, which must let nothing through that the first would not."""

import pytest
import torch

import reduce_runtime as rr


@pytest.fixture(params=[2, 3], ids=["by its key", "as the latest"])
def x(request):
    """The second call leaves a shortcut, and the third makes it the one that is tried first."""
    rr._cache.clear()
    x = torch.arange(6.0).view(2, 3).clone()
    for dims in [(0, 1), 1]:
        for _ in range(request.param):
            rr.sum(x, dims, True)
    return x


def test_dims_that_were_edited_in_place(x):
    dims = [1]
    for _ in range(4):
        rr.sum(x, dims)
    dims[0] = 0
    assert rr.sum(x, dims).tolist() == [3, 5, 7]


def test_another_backend_or_a_mode(x):
    with pytest.raises(rr.BackendError, match="cuda"), rr.use_backend("cuda"):
        rr.sum(x, 1, True)
    with torch.autograd.forward_ad.dual_level():
        dual = rr.sum(torch.autograd.forward_ad.make_dual(x, torch.ones(2, 3)), 1, True)
        assert torch.autograd.forward_ad.unpack_dual(dual).tangent.tolist() == [[3], [3]]


@pytest.mark.parametrize(
    ("dims", "keepdim"), [(1.0, True), (True, True), ((0, 1.0), True), ([0, True], True), (1, 1)]
)
def test_equal_arguments_of_a_wrong_type(x, dims, keepdim):
    with pytest.raises(TypeError):
        rr.sum(x, dims, keepdim)


def test_lazy_negation(x):
    assert rr.sum(torch._neg_view(x), 1, True).tolist() == [[-3], [-12]]


@pytest.mark.parametrize("size", [0, 20])
def test_shrunken_storage(x, size):
    x.untyped_storage().resize_(size)
    with pytest.raises(RuntimeError, match="storage"):
        rr.sum(x, 1, True)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_storage_must_reach_from_the_offset_to_the_last_element(backend):
    def view(missing):
        x = torch.ones(12)[5:11].view(2, 3)
        x.untyped_storage().resize_(44 - missing)
        return x

    for _ in range(2):
        assert rr.sum(view(0), 1, backend=backend).tolist() == [3, 3]
        with pytest.raises(RuntimeError, match="storage"):
            rr.sum(view(1), 1, backend=backend)


def test_a_zero_tensor_has_no_memory_to_read(x):
    assert rr.sum(torch._efficientzerotensor(2, 3), 1, True).tolist() == [[0], [0]]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_of_as_many_elements(x):
    with pytest.raises(NotImplementedError, match="nested"):
        rr.sum(torch.nested.nested_tensor([x[:1], x[1:]]), 1, True)


def test_a_sparse_tensor(x):
    with pytest.raises(NotImplementedError, match="sparse"):
        rr.sum(x.to_sparse(), 1, True)


def test_a_gradient_is_recorded(x):
    rr.sum(x.requires_grad_(), 1, True).sum().backward()
    assert x.grad.tolist() == [[1] * 3] * 2


def test_results_are_new_tensors_of_the_current_mode():
    x = torch.ones(3, 11)
    with torch.inference_mode():
        first = rr.sum(x, 1)
    second = rr.sum(x + 1, 1)
    assert (first.is_inference(), second.is_inference()) == (True, False)
    assert (first.tolist(), second.tolist()) == ([11] * 3, [22] * 3)


def test_out_is_written_in_place_and_autograd_notices(x):
    out = torch.zeros(2, 1)
    assert rr.sum(x, 1, True, out=out) is out
    assert (out.tolist(), out._version) == ([[3], [12]], 1)


def test_out_that_is_not_as_a_new_result_would_be(x):
    assert rr.sum(x, 1, True, out=torch._neg_view(torch.zeros(2, 1))).tolist() == [[3], [12]]
    assert rr.sum(x, 1, True, out=torch.zeros(2, 1).double()).tolist() == [[3], [12]]
    freed = torch.zeros(2, 1)
    freed.untyped_storage().resize_(4)
    with pytest.raises(RuntimeError, match="storage"):
        rr.sum(x, 1, True, out=freed)
    big = torch.ones(3000, 200)
    assert rr.sum(big, 1, out=big.view(-1)[-3000:]).tolist() == [200] * 3000


def test_a_second_input_is_guarded_like_the_first(x):
    assert rr.vecdot(x, x).tolist() == [5, 50]
    assert rr.vecdot(x, torch._neg_view(x)).tolist() == [-5, -50]
    assert rr.vecdot(x, x.T.contiguous().T).tolist() == [5, 50]
    assert rr.vecdot(x, x.clone().requires_grad_()).requires_grad
