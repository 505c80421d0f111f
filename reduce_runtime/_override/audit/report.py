"""An override's verdicts and counts, as text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch

from reduce_runtime._override.audit.ledger import RANDOM, Ledger

_BY_HAND = (
    "Left padding moves the bits of attention written by hand, as a softmax and a matmul; "
    "scaled_dot_product_attention keeps them."
)
_FAILED_ON_DEVICE = "The device's own kernel failed a test, so served unless refused or passed on"
_UNSEEN = (
    "Not seen: what ran outside the override or bypassed torch's operators, NumPy's and Python's "
    "random numbers, and a seed taken from the clock or the system."
)


def _listing(names: Iterable[str]) -> str:
    names = sorted(set(names))
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def reasons(ledger: Ledger) -> list[str]:
    """Why the run may have other bits on another machine. With none, the verdict is clean."""
    on_torch = {name for name, _ in list(ledger.passed_on)}
    on_torch |= {name for kind, name in list(ledger.outside) if kind != RANDOM}
    named = {
        "the override refused {}": {name for name, _ in list(ledger.refused)},
        "it allowed {} to run on torch's kernels": on_torch & ledger.allowed,
        "{} ran on torch's kernels": on_torch - ledger.allowed,
        "the random numbers of {} vary with the machine": ledger.varying_draws,
    }
    causes = [text.format(_listing(names)) for text, names in named.items() if names]
    causes += ledger.doubts
    if ledger.from_child.value:
        causes.append(f"in a child process, {ledger.from_child.value.decode(errors='replace')}")
    if not ledger.audit:
        causes.append("operators outside the chosen groups were not audited")
    return causes


def report(ledger: Ledger) -> str:
    why = reasons(ledger)
    random = {name: n for (kind, name), n in ledger.outside.items() if kind == RANDOM}
    if why:
        verdict = f"This run may not have the same bits on another machine: {'; '.join(why)}."
    else:
        proviso = " that also draws its random numbers on the CPU" * bool(random)
        # Many derivatives and composites are torch's formulas, which its releases change.
        release = ".".join(torch.__version__.split(".")[:2])
        verdict = f"This run has the same bits on any machine with torch {release}{proviso}."
    dependent = [*ledger.batch_dependent, *[_BY_HAND] * bool(ledger.attention_by_hand)]
    if dependent:
        batch = f"Some results depend on the batch or on padding. {' '.join(dependent)}"
    else:
        *first, last = [
            "the program sums over them",
            *["it draws random numbers for them"] * bool(ledger.drawers or random),
            *["a call that was not served does"] * bool(why),
        ]
        unless = " or ".join([*[", ".join(first)] * bool(first), last])
        batch = f"Nothing seen depends on the batch or on padding, unless {unless}."

    def mark(name: str) -> str:
        return f"{name} (allowed)" if name in ledger.allowed else name

    sections: dict[str, Mapping[str, int]] = {
        "Refused, outside the promise": {
            f"{name}: {why}": n for (name, why), n in ledger.refused.items()
        },
        "Passed on to torch, outside the promise": {
            f"{mark(name)}: {why}": n for (name, why), n in ledger.passed_on.items()
        },
        "Neither served nor known to be exact, outside the promise": {
            f"{kind}: {mark(name)}": n
            for (kind, name), n in ledger.outside.items()
            if kind != RANDOM
        },
        "Random numbers, which are torch's and vary with the device": random,
        "Served with reproducible bits": ledger.served,
        _FAILED_ON_DEVICE: ledger.failed_on_device,
    }
    lines = [verdict, batch]
    for title, counts in sections.items():
        if total := sum(counts.values()):
            lines.append(f"{title}: {total:,} call{'s' * (total != 1)}")
            lines += [f"{count:>12,}  {label}" for label, count in sorted(counts.items())]
    return "\n".join([*lines, _UNSEEN])
