"""Every example in the manual runs, and every link in it leads somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import HAS_OVERRIDE, slow_except

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = "import reduce_runtime.cli\nassert reduce_runtime.cli.main({!r}) == 0\n"


def script(page):
    """A page's Python blocks and `reduce-runtime` commands, in order."""
    parts = []
    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            parts.append(text)
        elif language == "sh":
            lines = [shlex.split(line, comments=True) for line in text.splitlines()]
            parts += [
                COMMAND.format(words[1:]) for words in lines if words[:1] == ["reduce-runtime"]
            ]
    return "\n".join(parts)


@pytest.mark.parametrize(
    "page", slow_except(filter(script, PAGES), ROOT / "README.md"), ids=lambda page: page.name
)
def test_examples_run(page, tmp_path):
    if not HAS_OVERRIDE and re.search(r"rr.override\(|fully_shard", script(page)):
        pytest.skip("this torch is too old for the override and for FSDP2")
    if '"cuda-sim"' in script(page):
        pytest.importorskip("triton", minversion="3.6")
    # As a module, because the harness's worker processes would run a main script again.
    (tmp_path / "page.py").write_text(script(page))
    command = [sys.executable, "-c", "import page"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"{page.name})" not in readme] == []
