"""A reader of the JSON that a release's `bench` wrote can read today's."""

import json
from pathlib import Path

import pytest

from reduce_runtime.cli import main

FILES = Path(__file__).with_name("files")
TINY = ["--elements", "3000", "--rounds", "1"]


@pytest.mark.slow
def test_bench_writes_a_chart_and_every_field_of_the_released_json(tmp_path):
    report, chart = tmp_path / "bench.json", tmp_path / "bench.png"
    chosen = ["--suite", "sum", "--suite", "latency", "--layout", "columns"]
    assert main(["bench", *chosen, *TINY, "--json", str(report), "--chart", str(chart)]) == 0
    assert chart.read_bytes().startswith(b"\x89PNG")
    now, then = (json.loads(path.read_text()) for path in (report, FILES / "bench-0.1.0.json"))
    assert (now["version"], now.keys()) == (then["version"], then.keys())
    assert now["latency"].keys() == then["latency"].keys()
    assert now["targets"][0].keys() == then["targets"][0].keys()
    for new, old in zip(now["results"], then["results"], strict=True):
        assert new["ratio"] == new["torch_seconds"] / new["seconds"]
        assert new.keys() == old.keys()
        assert all(new[key] == old[key] for key in old if not isinstance(old[key], float))
