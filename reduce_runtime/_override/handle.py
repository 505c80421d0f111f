"""An override's lifetime and its report."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

import torch

from reduce_runtime import _private
from reduce_runtime._override.audit import report
from reduce_runtime._override.audit.ledger import COMPILE, GROUPS, Ledger, covers_arithmetic, stem


class Override:
    """What `rr.override` returns: a context manager, whose counts outlive it.

    Attributes:
        served: Calls that ran here, by operator.
        passed_on: Calls that went to torch's kernel, by operator and reason.
        outside: With `audit`, calls on floating tensors that were neither served nor exact, by
            kind and operator.
        refused: Calls that a strict override raised for, by operator and reason.
        attention_by_hand: How often a softmax's result went into a batched matmul.
    """

    def __init__(
        self,
        strict: bool | None = None,
        audit: bool = False,
        ops: str | Iterable[str] = "all",
        allow: str | Iterable[str] = (),
    ) -> None:
        groups = parse_groups(ops)
        from reduce_runtime._override.dispatch import install

        install.device_keys()  # a vendor's package defines operators that `allow` may name
        strict = len(groups) == len(GROUPS) if strict is None else strict
        audit = audit or covers_arithmetic(groups)
        self._ledger = Ledger(groups, strict, audit, _parse_allow(allow))
        self._end = install.begin(self._ledger)

    def remove(self) -> None:
        """End this override. torch is as it was once none is left."""
        self._end()

    def __enter__(self) -> Override:
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        self._note_ending(error)
        self.remove()

    def _note_ending(self, error: BaseException | None) -> None:
        """What a run would have called after an error is unknown."""
        if is_failure(error):
            self._ledger.doubt(f"it ended early, with {type(error).__name__}")

    @property
    def reproducible(self) -> bool:
        """Whether the run so far has the same bits on any machine. `report()` says why not."""
        return not report.reasons(self._ledger)

    @property
    def served(self) -> dict[str, int]:
        return dict(self._ledger.served)

    @property
    def passed_on(self) -> dict[tuple[str, str], int]:
        return dict(self._ledger.passed_on)

    @property
    def outside(self) -> dict[tuple[str, str], int]:
        return dict(self._ledger.outside)

    @property
    def refused(self) -> dict[tuple[str, str], int]:
        return dict(self._ledger.refused)

    @property
    def attention_by_hand(self) -> int:
        return self._ledger.attention_by_hand

    def report(self) -> str:
        """The verdict, whether anything depends on the batch or on padding, and the counts."""
        return report.report(self._ledger)


def parse_groups(ops: str | Iterable[str]) -> frozenset[str]:
    if not isinstance(ops, Iterable):
        raise TypeError(f"ops must be 'all' or names of groups, got {ops!r}")
    names = [name.strip() for name in ops.split(",")] if isinstance(ops, str) else list(ops)
    if not names or any(name not in ("all", *GROUPS) for name in names):
        raise ValueError(f"ops must be 'all' or some of {', '.join(GROUPS)}; got {ops!r}")
    return frozenset(GROUPS if "all" in names else names)


def _parse_allow(allow: str | Iterable[str]) -> frozenset[str]:
    """A name with a library's namespace is not checked, since its operator may be defined later."""
    names = allow.split(",") if isinstance(allow, str) else allow
    names = list(names) if isinstance(names, Iterable) else [names]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"allow must be names of operators, such as 'igamma'; got {allow!r}")
    known = {COMPILE, *map(stem, _private.operator_names())} if names else set()
    for name in map(str.strip, names):
        if "::" not in stem(name) and stem(name) not in known:
            close = difflib.get_close_matches(name.removeprefix("torch."), known, 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(
                f"allow takes operators as the report prints them, and {name!r} is not one{hint}"
            )
    return frozenset(stem(name.strip()) for name in names)


def override(
    *,
    ops: str | Iterable[str] = "all",
    strict: bool | None = None,
    audit: bool = False,
    allow: str | Iterable[str] = (),
) -> Override:
    """Run torch's own operators here, in every thread, until the handle is left or removed.

    Meanwhile functions from `torch.compile` run eagerly, since compiled code would bypass it.

    Args:
        ops: "all", or some of the groups reductions, elementwise, softmax, norms, scans, scatter,
            matmul, attention, random and collectives, as a list or with commas.
        strict: Raise `BackendError` for a call that would be passed on to torch. With all groups,
            or all but random, raise too for any floating operator that is neither served nor
            exact. False warns once for each such operator. By default it is strict if all groups
            are chosen.
        audit: Also count the floating operators that are neither served nor known to be exact.
            It is always on with all groups, or all but random.
        allow: Operators that may run on torch's kernels, with no error or warning, named as the
            report prints them: "linalg_eigh" or "mylib::myop". They still spoil the verdict.
    """
    check_torch()
    return Override(strict, audit, ops, allow)


def is_failure(error: BaseException | None) -> bool:
    """Whether a program that ended with this has failed, which `sys.exit(0)` has not."""
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


def check_torch() -> None:
    if not hasattr(torch.library, "get_kernel"):
        raise RuntimeError(
            f"override() needs torch 2.9 or later, but this is {torch.__version__}; upgrade it, "
            "or call rr.sum and the other functions directly"
        )
