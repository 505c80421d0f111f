"""Which of torch's float32 OpInfos leave the promise, forward or backward.

python tests/support/census.py    # rewrites the table in docs/operators.md
"""

import collections
import re
from pathlib import Path

import torch

import opinfo_sweep as sweep

PAGE = Path(__file__).parents[2] / "docs/operators.md"
TABLE = re.compile(r"(?s)(?<=<!-- census -->\n).*(?=<!-- end -->)")


def outside(quick):
    """For each OpInfo, the operators that torch's kernels ran in its samples.

    If `quick`, those that the table does not list get only one sample, and no large one.
    """
    found, listed = {}, TABLE.search(PAGE.read_text())[0]
    with sweep.overridden("reference", {"strict": False}, 1) as handle:
        for name, op in sweep.operators().items():
            cases = [] if "_foreach_" in name else sweep.stock(sweep.samples, op, torch.float32)
            before = handle.outside, handle.passed_on
            small = [case for case in cases if sum(x.numel() for x in case.tensors) < 5000]
            for case in (
                small[len(small) // 2 :][:1] if quick and f"`{name}`" not in listed else cases
            ):
                sweep.attempt(sweep.run, case)
            if cases:
                found[name] = {x for (_, x), _ in handle.outside.items() - before[0].items()}
                found[name] |= {x for (x, _), _ in handle.passed_on.items() - before[1].items()}
    return found


def table(quick=False):
    found, rows = outside(quick), collections.defaultdict(list)
    for name, operators in sorted(found.items()):
        if operators == {name.replace(".", "_")}:
            rows["the same, with `_` for the dot"].append(name)
        elif operators:
            rows[", ".join(f"`{x}`" for x in sorted(operators))].append(name)
    lines = [f"| {', '.join(f'`{x}`' for x in xs)} | {to} |\n" for to, xs in sorted(rows.items())]
    within = sum(not operators for operators in found.values())
    head = f"Of {len(found)} OpInfos, {within} are within the promise. These are the others.\n\n"
    return "".join([head, "| some or all calls of | need `allow` for |\n|---|---|\n", *lines])


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text()))
