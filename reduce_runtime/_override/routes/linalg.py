"""Linear algebra, in the group `matmul`. Derivatives are torch's, made of served operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from reduce_runtime import _ops as rr
from reduce_runtime._compiler.formula import total
from reduce_runtime._compiler.specialize import as_list
from reduce_runtime._ops.core.dispatch import apply
from reduce_runtime._ops.core.formula_op import Formula
from reduce_runtime._ops.matrices import householder, triangular
from reduce_runtime._ops.matrices.exponential import exponential
from reduce_runtime._ops.matrices.triangular import solve
from reduce_runtime._ops.nn.matmul import matmul
from reduce_runtime._override.audit import exact
from reduce_runtime._override.operators import tensors_in
from reduce_runtime._override.routes.route import Check, Route, Serve, check_shape
from reduce_runtime._runtime import out as rules_of_out
from reduce_runtime.scalar import log

aten = torch.ops.aten

_LOG_SIZE = Formula("linalg.log_size", lambda x: total(log(abs(x))))
_CROSS = Formula(
    "linalg.cross", lambda a, b, c, x, y, z: (b * z - c * y, c * x - a * z, a * y - b * x)
)


def _by_columns(x: Tensor) -> Tensor:
    """LAPACK's layout, which most of torch's results have."""
    return x.mT.contiguous().mT


def _diagonal(x: Tensor) -> Tensor:
    return x.diagonal(0, -2, -1)


def _info(failed: Tensor, name: str, raises: bool) -> Tensor:
    """The first step that failed, counted from 1, or else 0."""
    info = torch.nn.functional.pad(failed, (1, 0)).byte().argmax(-1).int()
    if raises:
        aten._linalg_check_errors(info, name, is_matrix=info.ndim == 0)
    return info


def _cholesky(
    a: Tensor, upper: bool = False, check_errors: bool = False, name: str = "linalg.cholesky_ex"
) -> tuple[Tensor, Tensor]:
    u = triangular.cholesky(a if upper else a.mT)
    return _by_columns(u if upper else u.mT), _info(~(_diagonal(u) > 0), name, check_errors)


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return _by_columns(solve(lower.mT, solve(lower, b), upper=True))


def _identity(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)


def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    _info(_diagonal(factor) == 0, "cholesky_inverse", True)
    inverse = solve(factor.mT if upper else factor, _identity(factor))
    return matmul(inverse.mT, inverse).mT


def _solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    b = b.to(a.dtype)
    if left:
        return _by_columns(solve(a, b, upper, unitriangular))
    return _by_columns(solve(a.mT, b.mT, not upper, unitriangular).mT)


def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False
) -> tuple[Tensor, Tensor]:
    x = solve(a.mT if transpose else a, b, upper != transpose, unit)
    return _by_columns(x), _by_columns(a.expand(*x.shape[:-2], -1, -1).clone())


def _lu_factor(
    a: Tensor, pivot: bool = True, check_errors: bool = False, name: str = "linalg.lu_factor_ex"
) -> tuple[Tensor, Tensor, Tensor]:
    lu, pivots = triangular.lu(a, pivot)
    return _by_columns(lu), pivots, _info(_diagonal(lu) == 0, name, check_errors)


def _lu(a: Tensor, pivot: bool = True) -> tuple[Tensor, ...]:
    return aten.lu_unpack(*triangular.lu(a, pivot), True, pivot)


def _lu_unpack(lu: Tensor, pivots: Tensor, data: bool = True, permutation: bool = True) -> Any:
    """torch's kernel only copies, but does so out of bounds for pivots of another shape."""
    if permutation and lu.ndim > 1:
        check_shape("lu_unpack(): LU_pivots", pivots, (*lu.shape[:-2], min(lu.shape[-2:])))
    return aten.lu_unpack(lu, pivots, data, permutation)


def _lu_solve(
    lu: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return _by_columns(_lu_solve(lu, pivots, b.mT, True, not adjoint).mT)
    b = b.expand(*torch.broadcast_shapes(lu.shape[:-2], b.shape[:-2]), -1, -1)
    if not b.numel():
        return b.clone()
    order = triangular.row_order(pivots.long() - 1, pivots.shape[-1]).expand(b.shape)
    if adjoint:
        x = solve(lu.mT, solve(lu.mT, b), upper=True, unit=True)
        return _by_columns(x.scatter(-2, order, x))
    return _by_columns(solve(lu, solve(lu, b.gather(-2, order), unit=True), upper=True))


def _solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> Any:
    lu, pivots, info = _lu_factor(a, True, check_errors, "torch.linalg.solve_ex")
    if b.ndim == 1 or b.shape == a.shape[:-1]:
        return _lu_solve(lu, pivots, b.unsqueeze(-1), left).squeeze(-1), lu, pivots, info
    return _lu_solve(lu, pivots, b, left), lu, pivots, info


def _inverse(a: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    lu, pivots, info = _lu_factor(a, True, check_errors, "linalg.inv_ex")
    return _lu_solve(lu, pivots, _identity(a)), info


def _determinant(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The factors of the determinant, and the LU that its derivative reads."""
    lu, pivots = triangular.lu(a)
    stays = pivots == torch.arange(1, a.shape[-1] + 1, dtype=pivots.dtype, device=a.device)
    return _diagonal(lu).where(stays, -_diagonal(lu)), _by_columns(lu), pivots


def _det(a: Tensor) -> tuple[Tensor, ...]:
    factors, *lu = _determinant(a)
    return rr.prod(factors, -1), *lu


def _slogdet(a: Tensor) -> tuple[Tensor, ...]:
    factors, *lu = _determinant(a)
    return rr.prod(factors.sign(), -1), apply(_LOG_SIZE, (factors,), -1, False)[0], *lu


def _never_transposed(down: Serve, a: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Of a contiguous matrix, torch's derivatives expect the factors of its transpose.

    Every layout is copied, so that autograd adds a gradient's terms in one order.
    """
    a = a.mT.clone(memory_format=torch.contiguous_format).mT if a.ndim > 1 else a
    return down(a, *args, **kwargs)


def _geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    reflections, tau = householder.factor(a)
    return _by_columns(reflections), tau


def _qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    reflections, tau = householder.factor(a)
    rank = a.shape[-2] if mode == "complete" else tau.shape[-1]
    r = _by_columns(reflections[..., :rank, :].triu())
    if mode == "r":
        return a.new_empty(0), r
    return _by_columns(householder.orthogonal(reflections, tau, rank)), r


def _householder_product(reflections: Tensor, tau: Tensor) -> Tensor:
    return _by_columns(householder.orthogonal(reflections, tau, reflections.shape[-1]))


def _ormqr(
    reflections: Tensor, tau: Tensor, x: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    if left:
        return _by_columns(householder.multiply(reflections, tau, x, transpose))
    return _by_columns(householder.multiply(reflections, tau, x.mT, not transpose).mT)


def _cross(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    return torch.stack(apply(_CROSS, (*a.unbind(dim), *b.unbind(dim))), dim)


def _fit_cross(call: dict[str, Any]) -> None:
    for x in (call["self"], call["other"]):
        x.shape[call.get("dim", -1)] = min(x.real.shape[call.get("dim", -1)], 4)


def _fit_solvable(call: dict[str, Any]) -> None:
    """A blank matrix is singular, and blank pivots are out of range."""
    name = "pivots" if "pivots" in call else next(iter(call))
    call[name] = call[name].real.new_ones(call[name].shape)
    if name != "pivots":
        _diagonal(call[name].zero_()).fill_(1)


def _route(name: str, function: Serve) -> Route:
    """For a function of real matrices. It gives an empty `out` the layout that torch would."""
    resizes_by_columns = name not in ("cholesky", "cholesky_solve")

    def serve(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        if any(x.is_complex() for x in tensors_in(args)):
            raise NotImplementedError("it has complex numbers")
        results = function(*args, **kwargs)
        if out is None:
            return results
        outs, results = as_list(out), as_list(results)
        rules_of_out.check(name, outs, [y.dtype for y in outs], results[0].device)
        for x, y in zip(outs, results, strict=True):
            if resizes_by_columns and not x.numel() and x.shape != y.shape and x.dtype == y.dtype:
                x.resize_(y.shape).as_strided_(y.shape, y.stride())
        rules_of_out.fill(name, outs, results)
        return out

    chooses = name in ("_linalg_det", "_linalg_slogdet", "_linalg_solve_ex")
    return Route(serve, around=_never_transposed if chooses else None, fit=_fit_solvable)


_FUNCTIONS: dict[str, Serve] = {
    "linalg_cholesky_ex": _cholesky,
    "cholesky": lambda a, upper=False: _cholesky(a, upper, True, "cholesky")[0],
    "cholesky_solve": _cholesky_solve,
    "cholesky_inverse": _cholesky_inverse,
    "linalg_solve_triangular": _solve_triangular,
    "triangular_solve": _triangular_solve,
    "linalg_lu_factor_ex": _lu_factor,
    "linalg_lu": _lu,
    "linalg_lu_solve": _lu_solve,
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": _inverse,
    "_linalg_det": _det,
    "_linalg_slogdet": _slogdet,
    "geqrf": _geqrf,
    "linalg_qr": _qr,
    "linalg_householder_product": _householder_product,
    "ormqr": _ormqr,
    "linalg_matrix_exp": exponential,
}

ROUTES = {
    **{name: _route(name, function) for name, function in _FUNCTIONS.items()},
    "lu_unpack": Route(_lu_unpack, check=Check.OWN),
    "linalg_cross": Route(_cross, leaves=exact.integers, fit=_fit_cross),
}
