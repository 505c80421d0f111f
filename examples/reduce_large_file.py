"""The variance and mean of each column of a .npy file, under a memory cap smaller than the file.

    python examples/reduce_large_file.py [FILE.npy] [--cap-mib 64]

Without a file it writes a temporary one, eight times the cap. The cap is on memory beyond what
Python, torch and the compiled kernels already hold, and Linux enforces it. At the end the cap is
lifted, and the result is compared with one call on the whole file, mapped.
"""

import argparse
import contextlib
import re
import resource
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import reduce_runtime as rr


def chunks(table: np.memmap, chunk_bytes: int) -> Iterator[torch.Tensor]:
    """The table's rows, read from its file into one reused buffer."""
    rows = max(1, chunk_bytes // table[0].nbytes)
    buffer = np.empty((rows, *table.shape[1:]), table.dtype)
    with open(str(table.filename), "rb") as file:
        file.seek(table.offset)
        for start in range(0, len(table), rows):
            chunk = buffer[: len(table) - start]
            file.readinto(chunk.data)
            yield torch.from_numpy(chunk)


def stream(table: np.memmap, chunk_bytes: int) -> tuple[torch.Tensor, torch.Tensor]:
    accumulator = rr.Accumulator("var_mean", dims=0)
    for chunk in chunks(table, chunk_bytes):
        accumulator.update(chunk)
    return accumulator.result()


@contextlib.contextmanager
def memory_cap(extra_bytes: int) -> Iterator[None]:
    used_kib = re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (int(used_kib) * 1024 + extra_bytes, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def write_sample(path: Path, size: int) -> Path:
    table = np.lib.format.open_memmap(path, "w+", np.float32, (size // 256 + 7, 64))
    np.random.default_rng(0).random(dtype=np.float32, out=table)
    table.flush()
    return path


def report(path: Path, cap: int) -> None:
    try:
        table = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        sys.exit(f"{path} is not a whole .npy file: {error}")
    if not (table.ndim and table.size and table.flags.c_contiguous):
        sys.exit(f"{path} must hold at least one row, in C order; see np.ascontiguousarray")
    if table.dtype not in (np.float16, np.float32, np.float64):
        sys.exit(f"{path} holds {table.dtype}; it must be a float type in native byte order")

    # Threads and compilers take their memory before the cap.
    rr.Accumulator("var_mean").update(next(chunks(table, cap // 8))).result()
    with memory_cap(cap):
        print(f"file {table.nbytes >> 20} MiB, cap {cap >> 20} MiB")
        try:
            np.load(path)
            print("loading it whole: it fits under this cap")
        except MemoryError:
            print("loading it whole: out of memory")
        streamed = stream(table, cap // 8)
    print(f"in chunks: var {streamed[0].flatten()[:3]}, mean {streamed[1].flatten()[:3]}")

    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only read
    whole = rr.var_mean(torch.from_numpy(table), 0)
    if [x.numpy().tobytes() for x in streamed] != [x.numpy().tobytes() for x in whole]:
        sys.exit("the bits differ from one call on the whole")
    print("the same bits as one call on the whole")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--cap-mib", type=int, default=64)
    arguments = parser.parse_args()
    if arguments.cap_mib < 16:
        parser.error("--cap-mib must be at least 16")
    cap = arguments.cap_mib << 20
    with tempfile.TemporaryDirectory() as folder:
        report(arguments.file or write_sample(Path(folder, "sample.npy"), 8 * cap), cap)
