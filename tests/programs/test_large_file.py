import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "reduce_large_file.py"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's RLIMIT_DATA")


@pytest.mark.slow
def test_a_file_is_reduced_under_a_cap_that_stops_loading_it():
    run = subprocess.run(
        [sys.executable, EXAMPLE, "--cap-mib=24"], capture_output=True, text=True, timeout=600
    )
    assert run.returncode == 0, run.stderr
    assert "file 192 MiB, cap 24 MiB\nloading it whole: out of memory" in run.stdout
    assert run.stdout.endswith("the same bits as one call on the whole\n")


@pytest.mark.parametrize(
    ("table", "cut", "message"),
    [
        (np.ones((4, 3), order="F"), 0, "C order"),
        (np.ones((4, 3), ">f4"), 0, "byte order"),
        (np.ones((0, 3)), 0, "at least one row"),
        (np.ones((4, 3)), 8, "not a whole .npy file"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, table, cut, message):
    path = tmp_path / "table.npy"
    np.save(path, table)
    path.write_bytes(path.read_bytes()[: -cut or None])
    with pytest.raises(SystemExit, match=message):
        runpy.run_path(str(EXAMPLE))["report"](path, 1 << 24)
