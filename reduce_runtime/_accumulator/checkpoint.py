"""An accumulator as plain values and tensors, in a format that later releases go on reading.

A reduction is recognised by a witness: sample inputs, and a digest of the states and results that
it gives for them. The numerical contract fixes those, whereas the traced code of one and the same
definition may change from release to release.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Mapping
from typing import Any

import torch

from reduce_runtime import _execute
from reduce_runtime._accumulator.blocks import Block
from reduce_runtime._accumulator.request import Form, Request, bind
from reduce_runtime._accumulator.stretch import CPU, Stretch
from reduce_runtime._ir import BITS_DTYPES, Op, Type
from reduce_runtime._launch import Launch
from reduce_runtime._planner import aligned_blocks
from reduce_runtime.scalar._dtypes import PARTS

FORMAT = "reduce_runtime.Accumulator"
VERSION = 1

_FIELDS = {"reduction": str, "options": dict, "start": int, "stop": int}
_CHUNK_FIELDS = {
    "dtype": str,
    "shape": list,
    "dims": list,
    "samples": torch.Tensor,
    "witness": str,
    "states": list,
}
#: Part of version 1: the elements in a row of samples, and each (length, index base) tried.
_ROW = 11
_TRIALS = ((0, 0), (1, 0), (2, 0), (3, 2**33 + 5), (_ROW, 0))


def save(request: Request, held: Stretch) -> dict[str, Any]:
    saved: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "reduction": request.name,
        "options": dict(request.options),
        "start": held.start,
        "stop": held.stop,
        "chunks": None,
    }
    if form := held.form:
        samples, witness = _own_witness(form)
        saved["chunks"] = {
            "dtype": str(form.dtype).removeprefix("torch."),
            "shape": list(form.shape),
            "dims": list(form.call.dims),
            "samples": samples.clone(),
            "witness": witness,
            "states": [list(block.state) for block in held.blocks(CPU, copy=True)],
        }
    return saved


def load(request: Request, saved: Any) -> Stretch:
    """The stretch that was saved, if `request` computes what it was reduced with."""
    if not isinstance(saved, Mapping) or saved.get("format") != FORMAT:
        raise ValueError("this is not a checkpoint from Accumulator.state_dict()")
    if saved.get("version") != VERSION:
        raise ValueError(
            f"the checkpoint has version {saved.get('version')!r}, but this release reads up to "
            f"version {VERSION}"
        )
    _check_fields(saved, _FIELDS)
    start, stop, chunks = saved["start"], saved["stop"], saved.get("chunks")
    _require(0 <= start <= stop and (chunks is not None or start == stop), "start or stop")
    options = "".join(f", {name}={value}" for name, value in saved["options"].items())
    misfit = f"the checkpoint of {saved['reduction']}{options} does not fit {request}"
    if repr(list(saved["options"].values())) != repr([value for _, value in request.options]):
        raise ValueError(misfit)
    if chunks is None:
        if saved["reduction"] != request.name:
            raise ValueError(misfit)
        return Stretch(start, stop)

    _require(isinstance(chunks, Mapping), "chunks")
    _check_fields(chunks, _CHUNK_FIELDS)
    dtype, shape = getattr(torch, chunks["dtype"], None), tuple(chunks["shape"])
    _require(all(isinstance(size, int) and size >= 0 for size in shape), "shape")
    _require(isinstance(dtype, torch.dtype), "dtype")
    assert isinstance(dtype, torch.dtype)
    samples = chunks["samples"]
    _require(
        samples.dtype == torch.uint8 and samples.shape[1:] == (_ROW * dtype.itemsize,), "samples"
    )
    try:
        form = bind(request, shape, dtype)
    except (RuntimeError, IndexError, TypeError) as error:
        raise ValueError(f"{misfit}: {error}") from error
    if list(form.call.dims) != chunks["dims"]:
        raise ValueError(f"{misfit}: it was reduced over dims {tuple(chunks['dims'])}")
    if _witness(form, samples.cpu().contiguous()) != chunks["witness"]:
        raise ValueError(f"{misfit}: the two compute different things from {dtype}")

    spans = aligned_blocks(start * form.step, stop * form.step) if form.outputs else []
    _require(len(chunks["states"]) == len(spans), "states")
    expected = [(field.dtype, (form.outputs,)) for field in form.program.state]
    for state in chunks["states"]:
        _require(isinstance(state, list) and all(map(torch.is_tensor, state)), "states")
        _require([(field.dtype, field.shape) for field in state] == expected, "states")
    blocks = [
        Block(*span, tuple(field.detach() for field in state)).to(samples.device, copy=True)
        for span, state in zip(spans, chunks["states"], strict=True)
    ]
    return Stretch(start, stop, form, samples.device, blocks)


def _require(sound: bool, part: str) -> None:
    if not sound:
        raise ValueError(f"the checkpoint is damaged: its {part} entry is missing or malformed")


def _check_fields(saved: Mapping[str, Any], fields: Mapping[str, type]) -> None:
    for name, type in fields.items():
        _require(isinstance(saved.get(name), type), name)


def _witness(form: Form, samples: torch.Tensor) -> str:
    digest = hashlib.sha256(repr(form.results).encode())
    inputs = _execute.operands([samples.view(form.dtype)])
    for program in (form.program.emitting, form.program):
        for length, base in _TRIALS:
            outputs = [torch.empty(len(samples), dtype=d, device=CPU) for d in program.outputs]
            launch = Launch.over(
                program, inputs, outputs, [1], stop=length, index_base=base, params=form.params
            )
            _execute.prepare(launch, "reference")(inputs, outputs)
            for output in outputs:
                digest.update(repr(output.view(BITS_DTYPES[output.itemsize]).tolist()).encode())
    return digest.hexdigest()


@functools.lru_cache(maxsize=256)
def _own_witness(form: Form) -> tuple[torch.Tensor, str]:
    """Rows of ordinary values, and rows that hold a special one or a constant of the definition."""
    real = PARTS.get(form.dtype, form.dtype)
    special = torch.tensor(
        [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-30, 1e30, -1e30, *_constants(form)],
        dtype=torch.float64,
        device=CPU,
    )
    ordinary = torch.randn(
        (16 + 3 * len(special), _ROW * (2 if form.dtype in PARTS else 1)),
        dtype=torch.float64,
        device=CPU,
        generator=torch.Generator().manual_seed(0),
    )
    ordinary[8:16] *= 100
    if real == torch.bool:
        rows = ordinary > 0
    else:
        if not real.is_floating_point:
            ordinary, special = (ordinary * 4).long(), special.nan_to_num(0, 2**62, -(2**62)).long()
        rows, bits = ordinary.to(real), BITS_DTYPES[real.itemsize]
        exact = special.to(real).view(bits)
        # With each value's neighbours, so that a threshold or a comparison cannot change unseen.
        rows.view(bits)[16:, :2] = torch.cat([exact - 1, exact, exact + 1])[:, None]
    samples = rows.view(torch.uint8)
    return samples, _witness(form, samples)


def _constants(form: Form) -> list[float]:
    program, found = form.program, set()
    for node in (*program.lift.nodes, *program.combine.nodes, *program.finish.nodes):
        if node.op is Op.CONST and node.type.is_float:
            unsigned = torch.uint32 if node.type is Type.F32 else torch.uint64
            bits = torch.tensor(node.value, dtype=unsigned, device=CPU)
            found.add(bits.view(node.type.dtype).item())
        elif node.op is Op.CONST:
            found.add(float(node.value))
    return sorted(value for value in found if math.isfinite(value))
