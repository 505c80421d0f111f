"""The widest loads and stores that an operand's strides and address allow."""

from __future__ import annotations

from collections.abc import Sequence

from reduce_backends.cuda.job import Job, Walk, common_pow2, extent
from reduce_kernels.triton.variant import Access, Tile
from reduce_runtime.plugin import Axis

#: The widest load, and the alignment that it needs.
VECTOR_BYTES = 16


def _flattened(walk: Walk, k: int) -> Walk:
    """A walk as operand k sees it: one axis, if its own strides would merge them all."""
    if len(walk) == 1:
        return walk
    step = walk[-1].strides[k]
    merges = all(axis.strides[k] == step * extent(walk[n + 1 :]) for n, axis in enumerate(walk))
    return (Axis(extent(walk), walk[-1].strides),) if merges else walk


def vectors(
    job: Job, walks: Sequence[Walk], along: int, k: int, most: int
) -> tuple[int, bool, bool]:
    """Operand k's vectors along a walk, as the `vector`, `ragged` and `shifted` of `Access`."""
    (*outer, axis), itemsize = _flattened(walks[along], k), job.itemsizes[k]
    most, reduced = min(most, VECTOR_BYTES // itemsize), along == len(walks) - 1
    if axis.strides[k] != 1 or k in job.computed or (reduced and job.slices):
        return 1, False, False
    moved = [w for w in (*walks[:along], outer, *walks[along + 1 :]) if _moves(w, k)]
    others = [other.strides[k] for walk in moved for other in walk]
    length = job.length if reduced else axis.size
    starts = common_pow2(most, not job.aligned[k], job.start * reduced, *others)
    whole = common_pow2(starts, length, axis.size if outer else 0)
    # Where a ragged end costs nothing, one kernel serves every length.
    if starts == most > 1 and not outer and job.contraction and (reduced or k >= job.inputs):
        return most, True, False
    if job.is_brief and most * itemsize < 8 and k < job.inputs:
        return 1, False, False
    if (whole == most and not job.is_brief) or outer or length < 4 * most:
        return whole, False, False
    # A ragged load reads past its row, so rows must lie far enough apart that only the first and
    # the last could leave the tensor. It takes two words or more, and registers that a contraction
    # does not have. With slices, any program may read the first row or the last.
    loadable = most * itemsize >= max(8, 2 * itemsize) and min(others, default=2 * most) >= 2 * most
    if k >= job.inputs or (loadable and not (job.contraction or job.slices)):
        return most, True, starts < most
    return whole, False, False


def _moves(walk: Sequence[Axis], k: int) -> bool:
    return any(axis.strides[k] for axis in walk)


def widest(job: Job, walks: Sequence[Walk], tile: Tile, k: int) -> tuple[int, int, bool, bool]:
    """The walk that is best for operand k's vectors, or -1, and then what `vectors` gives."""
    dense = [w for w, walk in enumerate(walks) if walk[-1].strides[k] == 1]
    if tile.fastest == tile.reduced and not _moves(walks[-1], k):  # one element for a whole row
        dense = []
    along = max(dense, key=tile.run, default=-1)
    vector = vectors(job, walks, along, k, tile.run(along)) if dense else (1, False, False)
    return -1 if k >= job.inputs and vector[0] == 1 else along, *vector


def access(job: Job, walks: Sequence[Walk], tile: Tile, k: int) -> Access:
    moves, flat, repeats = [], [], []
    for w, walk in enumerate(walks):
        kept, axis = w != tile.reduced, walk[-1]
        # A single row counts as moving, so that it shares the kernel of several rows.
        moves.append(_moves(walk, k) or (kept and (k >= job.inputs or extent(walk) == 1)))
        flat.append(len(_flattened(walk, k)) == 1)
        shared = not flat[w] and not axis.strides[k]
        repeats.append(
            common_pow2(tile.run(w), axis.size, 0 if kept else job.start) if shared else 1
        )
    along, vector, ragged, shifted = widest(job, walks, tile, k)
    by_walk, computed = (tuple(moves), tuple(flat), tuple(repeats)), k in job.computed
    cut = ragged and k < job.inputs and job.contraction is not None
    return Access(tile, job.itemsizes[k], *by_walk, along, vector, ragged, shifted, computed, cut)
