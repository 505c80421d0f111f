"""An override's lifetime and its counts."""

from __future__ import annotations

import threading

import torch

_lock = threading.Lock()


class Override:
    """What `rr.override` returns: a context manager, whose counts outlive it.

    Attributes:
        served: Calls that ran here, by operator.
        passed_on: Calls that went to torch's kernel, by operator and reason.
        outside: With `audit`, calls of order-dependent operators that are not ours, by kind and
            operator.
    """

    def __init__(self, strict: bool, audit: bool) -> None:
        from reduce_runtime._override import kernels  # it imports dynamo, which takes a second

        self._kernels, self._counts = kernels, kernels.Counts(strict, audit)
        with _lock:
            kernels.activate([*kernels.active, self._counts])

    def remove(self) -> None:
        """End this override. torch is as it was once none is left."""
        with _lock:
            self._kernels.activate([c for c in self._kernels.active if c is not self._counts])

    def __enter__(self) -> Override:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    @property
    def served(self) -> dict[str, int]:
        return dict(self._counts.served)

    @property
    def passed_on(self) -> dict[tuple[str, str], int]:
        return dict(self._counts.passed_on)

    @property
    def outside(self) -> dict[tuple[str, str], int]:
        return dict(self._counts.outside)

    def report(self) -> str:
        """The counts, as text."""
        passed_on = {f"{name}: {why}": n for (name, why), n in self.passed_on.items()}
        outside = {f"{kind}: {name}": n for (kind, name), n in self.outside.items()}
        lines = [
            *_section("Served with reproducible bits", self.served),
            *_section("Passed on to torch, outside the promise", passed_on),
        ]
        if self._counts.audit:
            lines += _section("Order-dependent and not ours, outside the promise", outside)
        else:
            lines.append("Not audited: matmul, attention, softmax and the like may also have run.")
        return "\n".join([*lines, "Under the override, torch.compile runs its functions eagerly."])


def _section(title: str, counts: dict[str, int]) -> list[str]:
    total = sum(counts.values())
    rows = [f"{count:>12,}  {label}" for label, count in sorted(counts.items())]
    return [f"{title}: {total:,} call{'s' * (total != 1)}", *rows]


def override(*, strict: bool = False, audit: bool = False) -> Override:
    """Run torch's own reductions here, in every thread, until the handle is left or removed.

    Meanwhile functions from `torch.compile` run eagerly, since compiled code would bypass it.

    Args:
        strict: Raise `BackendError` for a call that would be passed on to torch.
        audit: Also count the order-dependent operators that are not reductions of ours.
    """
    if not hasattr(torch.library, "get_kernel"):
        raise RuntimeError(
            f"override() needs torch 2.9 or later, but this is {torch.__version__}; upgrade it, "
            "or call rr.sum and the other functions directly"
        )
    return Override(strict, audit)
