"""Gathering a step's calls and digests, and handing them to a file or to a check."""

from __future__ import annotations

import hashlib
import platform
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reduce_runtime._ops.reductions.digests import digest_texts
from reduce_runtime._override.audit import ledger
from reduce_runtime._record import covered, file
from reduce_runtime._record.calls import Repeat, Watcher
from reduce_runtime._record.file import CALLS, MODULE, NOTHING, OPTIMIZER, REST, Detail, Step
from reduce_runtime._record.values import Noted, Origin, Taken, settle

#: So many digests may wait on a device. Those of the CPU go before Python's collector ages them.
_WAITING, _WAITING_ON_CPU = 4096, 128
_CPU = torch.device("cpu")


@dataclass
class _Sum:
    """The digest of some calls, in no order."""

    count: int = 0
    total: int = 0

    def add(self, texts: Sequence[object]) -> None:
        self.total = (self.total + int(digest_texts(texts), 16)) % 2**64


def _device_in_words(device: torch.device) -> str:
    if device.type == "cpu":
        return f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
    name = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return f"{device} ({name(device)})" if name else str(device)


class Steps:
    """Call its methods through `call_unwatched`, and with its lock."""

    def __init__(self, sink: Any, detail: Detail, trains: bool) -> None:
        self.sink, self._detail, self.lock = sink, detail, threading.RLock()
        #: Whether the program has an optimizer, and how many steps have ended.
        self.trains, self.ended = trains, 0
        self.watcher = Watcher(self._add, sink.checks)
        self._run, self._covers = hashlib.sha256(), False
        self._facts, self._devices = dict[str, Any](), set[torch.device]()
        #: Other threads' results count in the last step, since their timing is chance.
        self._thread, self._late, self._calls_sum = threading.current_thread(), _Sum(), _Sum()
        self._begin()

    def _begin(self) -> None:
        #: Calls and covered results, whose digests may still be on a device.
        self._calls, self._groups = list[Noted](), list[tuple[_Sum, list[Taken]]]()
        self._count, self._waiting, self._results = 0, 0, _Sum()
        #: The norms whose running statistics this step has updated, by their ids.
        self.norms: dict[int, torch.nn.Module] = {}
        self._detailed = self.ended + 1 in self._detail
        # The first step may be the only one, and then its digest is made of its calls.
        self.watcher.set_enabled(self._detailed or not (self.ended or self.trains))

    @property
    def digest(self) -> str | None:
        return self._run.hexdigest()[:16] if self._covers else None

    def module_returned(self, module: torch.nn.Module, result: Any) -> None:
        statistics = [] if self.trains else self._statistics()
        self._cover(type(module).__name__, [[*covered.results(result), *statistics]])
        if not self.trains and threading.current_thread() is self._thread:
            self._end(MODULE)

    def backward_ended(self, gradients: list[tuple[Tensor, Tensor | None]]) -> None:
        """Each gradient comes after the tensor that it is of, or after itself."""
        names = [self.watcher.places.label_of(x) or "an input" for x, _ in gradients]
        pairs = [(f"gradient of {name}", y) for name, (_, y) in zip(names, gradients, strict=True)]
        self._cover("backward", [[(name, y)] for name, y in pairs if y is not None])

    def optimizer_stepped(self, optimizer: torch.optim.Optimizer) -> None:
        self.trains, places = True, self.watcher.places
        taken = list(covered.weights(optimizer, places, self.watcher.is_on))
        statistics = [places.take(*pair) for pair in self._statistics()]
        self._mark(file.WEIGHTS, f"{type(optimizer).__name__}.step", taken + statistics)
        self._end(OPTIMIZER, taken, statistics)

    def finish(self, failed: bool) -> None:
        self.watcher.is_on = False
        try:
            self._flush() if failed else self._end(REST)
        finally:
            self.watcher.set_enabled(False)

    def _statistics(self) -> list[tuple[str, Tensor]]:
        norms, self.norms = self.norms, {}
        return [pair for norm in norms.values() for pair in norm.named_buffers(recurse=False)]

    def _cover(self, module: str, groups: list[list[tuple[str, Tensor]]]) -> None:
        taken = [[self.watcher.places.take(*pair) for pair in group] for group in groups if group]
        total = self._results if threading.current_thread() is self._thread else self._late
        total.count += 1
        self._groups += [(total, group) for group in taken]
        self._mark(file.RESULTS, module, [x for group in taken for x in group])

    def _mark(self, what: str, module: str, values: list[Taken]) -> None:
        line = self.watcher.places.module_and_line()[1] if self._detailed else ""
        self._add(Noted(what, module, line, True, values, []), None)

    def _add(self, call: Noted, repeat: Repeat | None) -> Origin:
        with self.lock:
            origin = Origin(self.ended + 1, self._count, file.place_in_words(*call[:3]))
            self._calls.append(call)
            self._count += 1
            self._waiting += len(call.inputs) + len(call.results)
            most = _WAITING_ON_CPU if self._devices == {_CPU} else _WAITING
            if repeat or (self._waiting > most and call.operator != file.WEIGHTS):
                self._flush(repeat)
            return origin

    def _flush(self, repeat: Repeat | None = None) -> None:
        calls, groups = self._calls, self._groups
        self._calls, self._groups, self._waiting = [], [], 0
        self._devices |= settle([x for call in calls for x in (*call.inputs, *call.results)])
        self._covers |= any(x.digest for call in calls for x in call.inputs if not call.results)
        for total, group in groups:
            # Other names than a result's are known only in a step with detail.
            total.add(sorted(f"{x.name * x.name.startswith('result')} {x.digest}" for x in group))
        for call in () if self.ended else calls:
            # Of a result that is partly unwritten, the inputs tell what was written.
            read = [x.digest for x in call.results if x.digest]
            read = read or [x.digest or x.outline for x in call.inputs if x.digest is not None]
            if call.results and read:
                self._calls_sum.count += 1
                self._calls_sum.add(read)
        if self._detailed and calls:
            self._note_facts()
            self.sink.calls([call.stored(self.ended + 1) for call in calls], repeat)

    def _note_facts(self) -> None:
        seed, groups = (
            torch.initial_seed(),
            {group for one in ledger.active for group in one.groups},
        )
        facts: dict[str, Any] = {"seed": "none" if seed == ledger.SYSTEM_SEED else seed}
        facts["devices"] = self._devices.copy()
        if groups or not self._facts:  # an override may end before the record does
            every = groups == set(ledger.GROUPS)
            facts["groups"] = "all" if every else ",".join(sorted(groups)) or "none"
        changed = {name: value for name, value in facts.items() if self._facts.get(name) != value}
        self._facts |= changed
        if "devices" in changed:
            changed["devices"] = sorted(map(_device_in_words, self._devices))
        if changed:
            self.sink.facts(changed)

    def _end(
        self, kind: str, taken: Sequence[Taken] = (), in_no_order: Sequence[Taken] = ()
    ) -> None:
        self._flush()
        digests = [*[x.digest for x in taken], *sorted(str(x.digest) for x in in_no_order)]
        weights, results = digest_texts(digests) if digests else NOTHING, self._results
        if kind == REST:
            results = _Sum(results.count + self._late.count, results.total + self._late.total)
            if not (self.ended or results.count):
                kind, results, self._covers = CALLS, self._calls_sum, bool(self._calls_sum.count)
        step = Step(self.ended + 1, kind, weights, results.count, f"{results.total % 2**64:016x}")
        self._run.update(f"{weights if digests else step.results} ".encode())
        self._note_facts()
        self.sink.step(step)
        self.ended += kind != REST
        if kind in (OPTIMIZER, MODULE):
            self._begin()
