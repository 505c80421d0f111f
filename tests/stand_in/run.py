"""Run a script or a module in a process that has a stand-in device."""

import argparse
import gc
import os
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "npu", "musa"], default="cuda")
    parser.add_argument(
        "--emulate", action="store_true", help="compute with its emulator, not the CPU backend"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="PROGRAM is a module")
    parser.add_argument("program", metavar="PROGRAM")
    parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    gc.set_threshold(100_000)  # as in conftest.py
    first = os.getcwd() if options.is_module else str(Path(options.program).resolve().parent)
    others = [path for path in sys.path if path != str(HERE)]
    sys.path[:] = [*others, str(HERE.parent), str(HERE.parent / "support")]
    import stand_in

    stand_in.install(options.device, options.emulate)
    sys.path.insert(0, first)
    sys.argv = [options.program, *options.arguments]
    if options.is_module:
        runpy.run_module(options.program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(options.program, run_name="__main__")


if __name__ == "__main__":
    main()
