"""An accumulator as plain values and tensors, in a format that later releases go on reading.

A reduction is recognised by a witness: sample inputs, and a digest of the states and results that
it gives for them. The numerical contract fixes those, whereas the traced code of one and the same
definition may change from release to release.

Version 2 adds a checksum of everything else in the checkpoint, several inputs, and the counts of a
stream with masks. Version 3 holds the states that keep a mean, a norm or a product in range, where
earlier ones hold the plain state alone.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import torch

from reduce_runtime._accumulator.counters import Counters
from reduce_runtime._accumulator.progress import CPU, Progress
from reduce_runtime._accumulator.request import Request, Spec, bind, dtypes_named
from reduce_runtime._cache import memoized
from reduce_runtime._runtime import execute, memory
from reduce_runtime._runtime.defaults.blocks import Block
from reduce_runtime._runtime.launch import Launch
from reduce_runtime.scalar._dtypes import PARTS
from reduce_runtime.scalar._ir import BITS_DTYPES, Op, Type

FORMAT = "reduce_runtime.Accumulator"
VERSION = 3

_FIELDS = {"reduction": str, "options": dict, "start": int, "stop": int}
_CHUNK_FIELDS = {
    "dtype": str,
    "shape": list,
    "dims": list,
    "samples": torch.Tensor,
    "witness": str,
    "states": list,
}
#: Part of the format: the elements in a row of samples, and each (length, index base) tried.
_ROW = 11
_TRIALS = ((0, 0), (1, 0), (2, 0), (3, 2**33 + 5), (_ROW, 0))


def save(request: Request, progress: Progress) -> dict[str, Any]:
    saved: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "reduction": request.record.name,
        "options": dict(request.options),
        "start": progress.start,
        "stop": progress.stop,
        "chunks": None,
    }
    if spec := progress.spec:
        samples, witness = _samples_and_witness(spec)
        counters = progress.counters and progress.counters.to(CPU, copy=True)
        states = counters.levels if counters else [b.state for b in progress.blocks(CPU, copy=True)]
        saved["chunks"] = {
            "dtype": spec.dtype_names,
            "shape": list(spec.shape),
            "dims": list(spec.call.dims),
            "samples": samples.clone(),
            "witness": witness,
            "states": [list(state) for state in states],
            "counts": counters and counters.counts,
            "arrays": progress.arrays,
        }
    return {**saved, "checksum": _checksum(saved)}


def load(request: Request, saved: Any) -> Progress:
    """The progress that was saved, if `request` computes what it was reduced with."""
    if not isinstance(saved, Mapping) or saved.get("format") != FORMAT:
        raise ValueError("this is not a checkpoint from Accumulator.state_dict()")
    if saved.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"the checkpoint has version {saved.get('version')!r}, but this release reads up to "
            f"version {VERSION}"
        )
    _check_fields(saved, _FIELDS)
    if saved["version"] > 1 or "checksum" in saved:
        _check_fields(saved, {"checksum": str})
        if saved["checksum"] != _checksum({k: v for k, v in saved.items() if k != "checksum"}):
            raise ValueError(
                "the checkpoint is damaged: its states, positions or other entries do not match "
                "its checksum"
            )
    start, stop, chunks = saved["start"], saved["stop"], saved.get("chunks")
    _require(0 <= start <= stop and (chunks is not None or start == stop), "start or stop")
    options = "".join(f", {name}={value}" for name, value in saved["options"].items())
    misfit = f"the checkpoint of {saved['reduction']}{options} does not fit {request.text}"
    if repr(list(saved["options"].values())) != repr([value for _, value in request.options]):
        raise ValueError(misfit)
    if chunks is None:
        if saved["reduction"] != request.record.name:
            raise ValueError(misfit)
        return Progress(start, stop)

    _require(isinstance(chunks, Mapping), "chunks")
    _check_fields(chunks, _CHUNK_FIELDS)
    dtypes, shape = dtypes_named(chunks["dtype"]), tuple(chunks["shape"])
    _require(all(isinstance(size, int) and size >= 0 for size in shape), "shape")
    _require(all(isinstance(dtype, torch.dtype) for dtype in dtypes), "dtype")
    samples, width = chunks["samples"], _ROW * sum(dtype.itemsize for dtype in dtypes)
    _require(samples.dtype == torch.uint8 and samples.shape[1:] == (width,), "samples")
    try:
        spec = bind(request, shape, dtypes)
    except (RuntimeError, IndexError, TypeError) as error:
        raise ValueError(f"{misfit}: {error}") from error
    if list(spec.call.dims) != chunks["dims"]:
        raise ValueError(f"{misfit}: it was reduced over dims {tuple(chunks['dims'])}")
    stored = (saved["version"] < 3 and spec.plain) or spec
    if _witness(stored, samples.cpu().contiguous()) != chunks["witness"]:
        raise ValueError(f"{misfit}: the two compute different things from {chunks['dtype']}")

    states, counts, device = chunks["states"], chunks.get("counts"), samples.device
    expected = [(field.dtype, (spec.outputs,)) for field in stored.program.state]
    for state in states:
        _require(isinstance(state, list) and all(map(torch.is_tensor, state)), "states")
        _require([(field.dtype, field.shape) for field in state] == expected, "states")
    states = [tuple(field.detach().to(device, copy=True) for field in state) for state in states]
    if stored is not spec:
        states = [spec.widened(state, "reference") for state in states]
    loaded = Progress(start, stop, spec, device, arrays=bool(chunks.get("arrays")))
    if counts is not None:
        return loaded._replace(counters=Counters(counts.to(device, copy=True), states))
    spans = loaded.spans() if spec.outputs else []
    _require(len(states) == len(spans), "states")
    return loaded._replace(
        separate=[Block(*span, state) for span, state in zip(spans, states, strict=True)]
    )


def _checksum(value: Any) -> str:
    """The SHA-256 of nested plain values and tensors, wherever the tensors now lie."""
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, torch.Tensor):
        _require(value.layout is torch.strided and not value.is_meta, "states")
        digest = hashlib.sha256(f"{value.dtype}{list(value.shape)}".encode())
        flat = value.detach().cpu().contiguous().as_strided((value.numel(),), (1,))
        digest.update(flat.view(torch.uint8).numpy().data)
        return digest.hexdigest()
    text = f"[{','.join(map(_checksum, value))}]" if isinstance(value, (list, tuple)) else value
    return hashlib.sha256(repr(text).encode()).hexdigest()


def _require(sound: bool, part: str) -> None:
    if not sound:
        raise ValueError(f"the checkpoint is damaged: its {part} entry is missing or malformed")


def _check_fields(saved: Mapping[str, Any], fields: Mapping[str, type]) -> None:
    for name, type in fields.items():
        _require(isinstance(saved.get(name), type), name)


def _witness(spec: Spec, samples: torch.Tensor) -> str:
    digest = hashlib.sha256(repr(spec.results).encode())
    parts = samples.split([_ROW * dtype.itemsize for dtype in spec.dtypes], 1)
    inputs = memory.operands(
        [x.contiguous().view(d) for x, d in zip(parts, spec.dtypes, strict=True)]
    )
    for program in (spec.program.emitting, spec.program):
        for length, base in _TRIALS:
            outputs = [torch.empty(len(samples), dtype=d, device=CPU) for d in program.outputs]
            launch = Launch.over(
                program, inputs, outputs, [1], stop=length, index_base=base, params=spec.params
            )
            execute.prepare(launch, "reference")(inputs, outputs)
            for output in outputs:
                digest.update(repr(output.view(BITS_DTYPES[output.itemsize]).tolist()).encode())
    return digest.hexdigest()


@memoized
def _samples_and_witness(spec: Spec) -> tuple[torch.Tensor, str]:
    samples = torch.cat([_samples(spec, number) for number in range(len(spec.dtypes))], 1)
    return samples, _witness(spec, samples)


def _samples(spec: Spec, number: int) -> torch.Tensor:
    """For one input, the bytes of rows of ordinary values, and of rows that hold a special value
    or a constant of the definition.
    """
    dtype = spec.dtypes[number]
    real = PARTS.get(dtype, dtype)
    special = torch.tensor(
        [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-30, 1e30, -1e30, *_constants(spec)],
        dtype=torch.float64,
        device=CPU,
    )
    ordinary = torch.randn(
        (16 + 3 * len(special), _ROW * (2 if dtype in PARTS else 1)),
        dtype=torch.float64,
        device=CPU,
        generator=torch.Generator().manual_seed(number),
    )
    ordinary[8:16] *= 100
    if real == torch.bool:
        rows = ordinary > 0
    else:
        if not real.is_floating_point:
            ordinary, special = (ordinary * 4).long(), special.nan_to_num(0, 2**62, -(2**62)).long()
        rows, bits = ordinary.to(real), BITS_DTYPES[real.itemsize]
        special_bits = special.to(real).view(bits)
        # With each value's neighbours, so that a threshold or a comparison cannot change unseen.
        near = torch.cat([special_bits - 1, special_bits, special_bits + 1])
        rows.view(bits)[16:].narrow(1, 2 * number % (_ROW - 1), 2).copy_(near[:, None])
    return rows.view(torch.uint8)


def _constants(spec: Spec) -> list[float]:
    program, values = spec.program, set()
    for node in (*program.lift.nodes, *program.combine.nodes, *program.finish.nodes):
        if node.op is Op.CONST and node.type.is_float:
            unsigned = torch.uint32 if node.type is Type.F32 else torch.uint64
            bits = torch.tensor(node.value, dtype=unsigned, device=CPU)
            values.add(bits.view(node.type.dtype).item())
        elif node.op is Op.CONST:
            values.add(float(node.value))
    return sorted(value for value in values if math.isfinite(value))
