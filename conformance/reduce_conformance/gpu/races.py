"""compute-sanitizer's race check. Run as a program, this is the work that it watches."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import reduce_runtime as rr
from reduce_conformance import bits
from reduce_conformance.cases import values
from reduce_conformance.cases.operations.operation import Unsupported
from reduce_conformance.report.results import Finding

# Short rows, long rows, a split row, columns, and a gather.
_WALKS = (((300, 9), 1), ((3, 3000), 1), ((1, 40001), 1), ((700, 36), 0), ((12, 5, 70), (0, 2)))
_FINISHED = "every result has the reference's bits"


def _sanitizer() -> str:
    homes = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    folders = [*os.get_exec_path(), *(str(Path(home, "bin")) for home in homes if home)]
    if path := shutil.which("compute-sanitizer", path=os.pathsep.join(folders)):
        return path
    raise Unsupported("compute-sanitizer is not on PATH or in the CUDA toolkit")


def racecheck(name: str, backend: str, device: str, timeout: float) -> Finding:
    command = [_sanitizer(), "--tool", "racecheck", "--target-processes", "application-only"]
    command += [sys.executable, "-m", __name__, backend, device]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=timeout
    )
    if "Device not supported" in done.stdout:
        raise Unsupported("compute-sanitizer does not support this device")
    summary = re.search(r"RACECHECK SUMMARY: (\d+) hazard.*", done.stdout)
    if summary and summary[1] == "0" and _FINISHED in done.stdout and not done.returncode:
        return Finding.judged(name, True, f"no hazard in {len(_WALKS)} walks of sum and var")
    return Finding.judged(name, False, f"exit status {done.returncode}: {done.stdout[-2000:]}")


def _work(backend: str, device: str) -> None:
    for shape, dims in _WALKS:
        x = values.generate("wide", torch.float32, 1, torch.Size(shape).numel(), 0).view(shape)
        for name in ("sum", "var"):
            function = getattr(rr, name)
            expected = function(x, dims, backend="reference")
            actual = function(x.to(device), dims, backend=backend).cpu()
            if why := bits.difference([expected], [actual]):
                sys.exit(f"{name} of {shape} over {dims}: {why}")
    print(_FINISHED)


if __name__ == "__main__":
    _work(*sys.argv[1:])
