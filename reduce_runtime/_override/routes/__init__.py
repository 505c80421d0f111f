"""What each group of the override serves: an operator in all forms, one form, or one overload."""

from __future__ import annotations

from collections.abc import Collection

from reduce_runtime._override.operators import Operator, names
from reduce_runtime._override.routes import (
    absent_terms,
    assignments,
    bags,
    distances,
    elementwise,
    fourier,
    grids,
    histograms,
    indexing,
    layers,
    linalg,
    losses,
    norms,
    powers,
    random,
    ranks,
    reductions,
    resampling,
    sparse,
    special,
    training,
)
from reduce_runtime._override.routes.route import Check, Route

#: By an operator's family or one overload of it: groups and routes, in the order they are tried.
Routes = dict[str, list[tuple[str, Route]]]

_TABLES = {
    "random": random.ROUTES,
    "reductions": reductions.ROUTES,
    "elementwise": elementwise.ROUTES
    | absent_terms.ROUTES
    | powers.ROUTES
    | special.ROUTES
    | training.ROUTES
    | resampling.ELEMENTWISE,
    "softmax": layers.SOFTMAX | losses.ROUTES,
    "norms": norms.ROUTES,
    "scans": indexing.SCANS | ranks.ROUTES,
    "scatter": indexing.SCATTER
    | assignments.ROUTES
    | resampling.SCATTER
    | grids.ROUTES
    | histograms.ROUTES
    | bags.ROUTES
    | sparse.ROUTES,
    "matmul": layers.MATMUL | linalg.ROUTES | distances.ROUTES | fourier.ROUTES,
    "attention": layers.ATTENTION,
}

#: torch builds these from other operators, but a device may have kernels of its own for them. With
#: the group in force they run as torch builds them.
BUILT_FROM_PARTS = {
    "random": random.BUILT_FROM_PARTS,
    "reductions": names("""
        l1_loss kl_div cross_entropy_loss nll_loss nll_loss_nd nll_loss2d poisson_nll_loss
        hinge_embedding_loss margin_ranking_loss cosine_embedding_loss triplet_margin_loss
        soft_margin_loss binary_cross_entropy_with_logits multilabel_margin_loss cosine_similarity
        pairwise_distance linalg_norm linalg_matrix_norm frobenius_norm special_logsumexp dist
        std var std_mean var_mean
    """),
    # Ascend's packed sequences keep their padding.
    "matmul": names("""
        _grouped_mm einsum tensordot bilinear _trilinear _pack_padded_sequence _pad_packed_sequence
    """),
}


def routes_of(groups: Collection[str]) -> Routes:
    tables = dict(_TABLES)
    if "collectives" in groups:
        from reduce_runtime.distributed._override import COLLECTIVES

        tables["collectives"] = {
            name.removesuffix("_"): Route(serve, check=Check.NONE)
            for name, serve in COLLECTIVES.items()
        }
    routes: Routes = {}
    for group, table in tables.items():
        for name, route in table.items() if group in groups else ():
            routes.setdefault(name, []).append((group, route))
    return routes


def find(routes: Routes, operator: Operator) -> list[tuple[str, Route]]:
    overload = f"{operator.family}.{operator.overload or 'default'}"
    return routes.get(overload) or routes.get(operator.name) or routes.get(operator.family, [])
