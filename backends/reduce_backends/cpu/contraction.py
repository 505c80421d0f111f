"""Tiling and launching a contraction on the CPU. None of the numbers here changes a bit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from reduce_backends.cpu import jit, native
from reduce_backends.cpu.general.tiling import round_up
from reduce_kernels.llvm.builder import CACHE_LINE, WORD, size_of
from reduce_kernels.llvm.contraction import loops
from reduce_kernels.llvm.contraction.panels import fold_panels
from reduce_kernels.llvm.contraction.table import (
    COLUMNS,
    MOST_COLUMNS,
    MOST_ROWS,
    PANEL,
    REDUCED,
    ROWS,
    STRIP,
    Cursor,
    Operand,
    Reading,
    Table,
    is_staged,
)
from reduce_kernels.llvm.contraction.walk import contract
from reduce_kernels.llvm.target import Target
from reduce_runtime.plugin import LOAD_TYPES, Axis, Chain, Launch, Type, ceil_div, floor_pow2

#: Up to this many rows, shuffling each row's products is cheaper than transposing the inputs.
_DOT_ROWS = 2
#: The elements of a task's rows that are staged at a time.
_STAGED = 32768
#: The most elements in one fold.
_DEPTH = 2048
#: The bytes of a task's counters.
_COUNTERS = 3 << 18
#: The products that are worth a thread. Loading an element counts as this many of them.
_THREAD_WORK, _LOAD_WORK = 1 << 19, 4
#: A wide tile needs this many rows to repay its panel, and a program of at most this many nodes.
_WIDE_ROWS, _WIDE_NODES = 4, 16
#: The elements in one fold of a wide tile, and its time for a product over a narrow tile's.
_WIDE_DEPTH, _WIDE_COST = 256, 0.6


class _Tuning(NamedTuple):
    #: The most tiles of a task.
    tiles: int
    #: The most elements in one fold, if each is a line of its own.
    lines: int
    #: How many bytes on to prefetch in a long line. With 0, the next tile is prefetched.
    near: int


#: By `Target.is_zen`. Each is the fastest found on one processor: Zen 5 and Ice Lake.
_TUNING = {True: _Tuning(16, 256, 0), False: _Tuning(64, 32, 256)}


class Roles(NamedTuple):
    """A plan's kept axes by their part in a tile. Those of one part count as one flat axis."""

    batch: list[Axis]
    rows: list[Axis]
    columns: list[Axis]


def suits(launch: Launch, target: Target) -> bool:
    """Whether the register-blocked walk serves a launch better than the general one."""
    program = launch.program
    possible = len(program.inputs) > 1 and launch.dims and not program.consumes
    return bool(possible and _roles(launch, target))


def table(chain: Chain, target: Target, threads: int) -> native.Table | None:
    """For a chain of one link. None if its slices leave no tile with one slice."""
    launch = chain.links[0].launch
    if chain.slices:  # a plan merges no axes that their strides tell apart
        launch = replace(launch, output_strides=launch.output_strides + chain.slices.strides)
    if (roles := _roles(launch, target)) is None:
        return None
    work = launch.length * launch.plan.outputs
    work += _LOAD_WORK * work // _size(roles.rows)
    useful = ceil_div(work, _THREAD_WORK)
    words, workspace = _lay_out(chain, launch, roles, target, min(threads, useful))
    return native.Table.of(jit.address(contract, target), words, workspace, brief=useful == 1)


def _size(axes: Sequence[Axis]) -> int:
    return math.prod([axis.size for axis in axes])


def _is_wide(launch: Launch, target: Target, rows: int, columns: int) -> bool:
    """Whether to fold by panels. With 32 registers a square of columns is large enough."""
    program = launch.program
    return (
        target.vector < STRIP
        and target.has("avx2")
        and rows >= _WIDE_ROWS
        and columns >= 2 * STRIP
        and [*map(LOAD_TYPES.get, program.inputs), *program.state] == [Type.F32] * 3
        and len(program.lift.nodes) + len(program.combine.nodes) <= _WIDE_NODES
        and not (program.uses_index or program.uses_counts)
    )


def _roles(launch: Launch, target: Target) -> Roles | None:
    """The cheapest way to tile. With no rows, as for a vector times a matrix, there is one row."""
    plan, lanes, inputs = launch.plan, target.vector, range(len(launch.program.inputs))
    moving = {k for k in inputs if any(axis.strides[k] for axis in plan.reduced)}
    groups: dict[frozenset[int], list[Axis]] = {}
    operands, sliced = len(inputs) + len(launch.program.outputs), []
    for axis in plan.kept:
        if any(axis.strides[operands:]):
            sliced.append(axis)
        else:
            groups.setdefault(frozenset(k for k in inputs if axis.strides[k]), []).append(axis)
    choices = []
    for varying, columns in groups.items():
        if moving & varying and moving - varying:
            apart = [axes for other, axes in groups.items() if not other & varying]
            rows = max(apart, key=_size, default=[])
            batch = [
                a
                for axes in groups.values()
                if axes is not rows and axes is not columns
                for a in axes
            ]
            choices.append(Roles(sliced + batch, rows, columns))

    def cost(roles: Roles) -> float:
        """For each output, in vector products."""
        rows, columns = _size(roles.rows), _size(roles.columns)
        scattered = roles.columns[-1].strides[len(inputs)] != 1
        products = launch.length * (1 + _LOAD_WORK / rows) + 2 * lanes * scattered
        vectors = ceil_div(columns, lanes)
        if _is_wide(launch, target, rows, columns):
            # Broadcasting the rows costs each tile about one more vector.
            vectors = round_up(columns, STRIP) // lanes + ceil_div(columns, MOST_COLUMNS)
            products *= _WIDE_COST
        return products * vectors / columns

    best = min(choices, key=cost, default=None)
    return best if best and (best.rows or 2 * _size(best.columns) >= lanes) else None


def _merged(axes: Sequence[Axis], k: int, width: int) -> list[int]:
    """Operand k's list of axes, which may merge where those of other operands do not."""
    words: list[int] = []
    for axis in reversed(axes):
        if words and axis.strides[k] * width == words[-2] * words[-1]:
            words[-2] *= axis.size
        else:
            words += (axis.size, axis.strides[k] * width)
    return words or [1, 0]


def _lay_out(
    chain: Chain, launch: Launch, roles: Roles, target: Target, threads: int
) -> tuple[list[int], int]:
    """The walk's table, and the size of its workspace."""
    program, lanes, tuning = launch.program, target.vector, _TUNING[target.is_zen]
    inputs, dtypes = len(program.inputs), program.inputs + program.outputs
    axes = (roles.rows, roles.columns, launch.plan.reduced)
    batch, rows, columns = map(_size, roles)

    lists, ways = [], []
    for k, dtype in enumerate(dtypes):
        merged = [_merged(part, k, dtype.itemsize) for part in (*axes, roles.batch)]
        kept = COLUMNS if any(axis.strides[k] for axis in roles.columns) else ROWS
        # Vectors follow the longer dense run.
        runs = [size * (stride == dtype.itemsize) for size, stride, *_ in merged]
        lengthwise = runs[REDUCED] > runs[kept] or (kept == ROWS and not runs[ROWS])
        lists.append(merged)
        ways.append(
            (ROWS, COLUMNS) if k >= inputs else (kept, REDUCED) if lengthwise else (REDUCED, kept)
        )
    lengthwise = all(along == REDUCED for _, along in ways[:inputs])
    wide = _is_wide(launch, target, rows, columns)
    reading = Reading(tuple(ways[:inputs]), dots=lengthwise and rows <= _DOT_ROWS, panels=wide)
    strip, unit = (STRIP, PANEL) if wide else (lanes, 1)

    task_rows = ceil_div(rows, ceil_div(rows, MOST_ROWS))
    blocks, tile, depth = batch * ceil_div(rows, task_rows), lanes, floor_pow2(_STAGED // task_rows)
    if wide:
        # Tiles of one width, and as many for each thread.
        tiles = ceil_div(columns, MOST_COLUMNS)
        tiles = round_up(tiles, threads) if blocks < threads else tiles
        tile, depth = round_up(ceil_div(columns, tiles), STRIP), _WIDE_DEPTH
    elif (REDUCED, COLUMNS) in ways:
        depth = min(depth, tuning.lines)
    depth, tiles = min(depth, _DEPTH, round_up(launch.length, lanes)), ceil_div(columns, tile)
    wanted = ceil_div(4 * threads, blocks) if threads > 1 else 1
    counter = ceil_div(launch.length, unit).bit_length() * task_rows * tile * program.state_bytes
    most = min(tuning.tiles, ceil_div(_COUNTERS, counter))
    task_tiles = ceil_div(tiles, max(ceil_div(tiles, most), wanted))
    tasks = blocks * ceil_div(tiles, task_tiles)
    extents = (task_rows, tile, depth)

    used = round_up(len(dtypes) * size_of(Cursor), CACHE_LINE)
    params_at = size_of(Table) + len(dtypes) * size_of(Operand)
    operands: list[int] = []
    rest, (_, reads, writes) = native.params(launch), chain.links[0]
    for k, (dtype, (across, along), merged) in enumerate(zip(dtypes, ways, lists, strict=True)):
        staged = k < inputs and is_staged(across, along, wide)
        direction = "out" if k >= inputs else "widened" if staged else "in"
        held = (LOAD_TYPES[dtype].dtype if staged else dtype).itemsize
        pitch = held * (lanes + (MOST_ROWS if along == ROWS else extents[along]))
        offsets_at = used + round_up(pitch * extents[across], CACHE_LINE)
        places = []
        for words in (merged[-1], merged[across], merged[along]):
            places.append(params_at + WORD * len(rest))
            rest += words
        next_tile, next_step = merged[COLUMNS][1] * tile, merged[REDUCED][1] * depth
        is_long = along == REDUCED and merged[REDUCED][0] * dtype.itemsize >= 4 * tuning.near
        near = tuning.near if is_long and not wide else 0
        operands += Operand(
            (reads + writes)[k],
            jit.address(loops.copy, target, program, (dtype, direction)),
            dtype.itemsize,
            held,
            int(staged),
            across,
            along,
            batch_at=places[0],
            across_at=places[1],
            along_at=places[2],
            buffer_at=used,
            pitch=pitch,
            offsets_at=offsets_at,
            next_tile=near or next_tile,
            next_depth=near or next_step - (task_tiles - 1) * next_tile,
            next_task=near or next_tile - (launch.length - 1) // depth * next_step,
        )
        used = offsets_at + round_up(WORD * extents[across], CACHE_LINE)

    slices_at = params_at + WORD * len(rest)
    for axis in [*reversed(roles.batch), Axis(1, ())] if chain.slices else ():
        rest += axis.size, *[WORD * n for n in (*axis.strides[len(dtypes) :], 0, 0, 0)[:3]]

    # A tile that is folded in one go leaves nothing behind, so all share one counter.
    apart = counter if launch.length > depth else 0
    fields = Table(
        fold=jit.address(fold_panels if wide else loops.fold, target, program, reading),
        finish=jit.address(loops.finish, target, program),
        params_at=params_at,
        inputs=inputs,
        operands=len(dtypes),
        start=launch.start,
        length=launch.length,
        index_base=launch.index_base,
        total=launch.count,
        rows=rows,
        columns=columns,
        task_rows=task_rows,
        task_columns=task_tiles * tile,
        depth=depth,
        tile_columns=tile,
        strip=strip,
        unit=unit,
        tasks=tasks,
        workers=min(threads, tasks),
        worker_bytes=round_up(used + counter + (task_tiles - 1) * apart, CACHE_LINE),
        counters_at=used,
        counter_bytes=apart,
        slices=chain.bounds.start if chain.slices else 0,
        ordered=int(len(chain.bounds) > 2),
        slices_at=slices_at,
    )
    return [*fields, *operands, *rest], fields.workers * fields.worker_bytes
