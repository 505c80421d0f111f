"""`run --check`: holding a run to a record as it goes, and repeating the call that is at fault."""

from __future__ import annotations

import _thread
import re
import tempfile
import threading
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from reduce_runtime import _private
from reduce_runtime._override.operators import device_of, tensors_in
from reduce_runtime._record.calls import Repeat
from reduce_runtime._record.comparison import Comparison, printable
from reduce_runtime._record.difference import Difference, Matcher, differing
from reduce_runtime._record.file import CUT, RANDOM_KEY, Call, Detail, Reader, Step
from reduce_runtime._record.kinds import PLACEMENT
from reduce_runtime._record.values import fills_storage
from reduce_runtime._runtime.memory import reach_of


def _compacted(x: Tensor) -> Tensor:
    """A view would be saved with all of its storage. It keeps its strides unless they are wide."""
    if type(x) is not Tensor or x.layout is not torch.strided or fills_storage(x):
        return x
    if 0 in x.stride() or reach_of(x) > 8 * x.numel():
        return x.clone()
    return x.new_zeros(reach_of(x)).as_strided(x.shape, x.stride()).copy_(x)


class Checker:
    """It takes what a `Writer` would, and ends the program at the first difference."""

    checks = True

    def __init__(self, path: Path, facts: dict[str, Any], detail: Detail | None) -> None:
        self._reader, self._facts = Reader(path), facts.copy()
        self.detail = detail or self._reader.detail
        self._facts["detail"] = self.detail.text
        self._comparison = Comparison(
            [path.name, "this run"], [self._reader.facts, self._facts], True
        )
        self._steps, self.stopped, self._repeat = iter(self._reader), False, list[str]()
        self._next()

    def _next(self) -> None:
        self._expected = next(self._steps, Step(0, CUT, "", 0, ""))
        self._calls, self._matcher = list[Call](), Matcher(self._expected.calls)

    def facts(self, changed: dict[str, Any]) -> None:
        self._facts |= changed

    def calls(self, calls: list[Call], repeat: Repeat | None) -> None:
        """`repeat` is for the last. A call with no match may yet find one, until the step ends."""
        for call in () if self.stopped else calls:
            self._calls.append(call)
            if expected := self._matcher.contradiction(call):
                around = self._expected.calls, self._calls
                fault = Difference(self._expected.number, "", (expected, call), True, around)
                self._comparison.difference = fault
                self._repeat = self._save(repeat, expected, call) if repeat else []
                self._stop()

    def step(self, step: Step) -> None:
        if self.stopped or not self._comparison.add(
            self._expected, step._replace(calls=self._calls)
        ):
            self._stop()
        self._next()

    def _stop(self) -> NoReturn:
        self.stopped = True
        if threading.current_thread() is not threading.main_thread():
            _thread.interrupt_main()
        raise SystemExit(1)

    def end(self, ending: dict[str, Any], children: dict[str, bool | None]) -> tuple[str, bool]:
        endings = self._reader.ending, ending | {"error": None} if self.stopped else ending
        self._comparison.conclude(endings)
        lines = [f"Checked against {self._reader.path}.", *self._comparison.lines, *self._repeat]
        expected = (self._reader.ending or {}).get("processes", [])
        failed = [name for name in expected if not children.get(name)]
        failed += [
            name for name, agrees in children.items() if agrees is False and name not in failed
        ]
        if failed:
            lines.append(f"These child processes differ, or did not finish: {', '.join(failed)}.")
        return "\n".join(map(printable, lines)), self._comparison.agrees and not failed

    def _save(self, repeat: Repeat, expected: Call, call: Call) -> list[str]:
        """Save a call's inputs, and return the lines that run it on its device and on the CPU."""
        if not repeat.inputs:
            return ["Its inputs were not kept. To have them saved, turn checkpointing off."]
        got = differing(expected.results, call.results, True)[0][1]
        assert got is not None
        device = device_of(repeat.inputs.values(), repeat.inputs)
        inputs = {k: None if k in PLACEMENT else x for k, x in repeat.inputs.items()}
        inputs |= {"non_blocking": False} if "non_blocking" in inputs else {}
        gradients = repeat.gradients
        try:
            prefix = f"{self._reader.path.stem}.{re.sub(r'[^A-Za-z0-9_]', '_', call.operator)}."
            with tempfile.NamedTemporaryFile(
                suffix=".pt", prefix=prefix, dir=".", delete=False
            ) as f:
                torch.save(
                    _private.tree_map_only(Tensor, _compacted, (inputs, [*gradients.values()])), f
                )
        except OSError as error:
            return [f"Its inputs could not be saved in the current folder: {error.strerror}."]
        name = re.sub(r"^gradient of |, term \d+$", "", got.name)
        tensor = re.sub(r"^(?!result)(\w+)", r'inputs["\1"]', name)
        body = [f"result = torch.ops.{repeat.path}(**inputs)"]
        if gradients:
            outputs = ", ".join(gradients)
            body = [f"{tensor}.requires_grad_()", *body]
            body += [f"(result,) = torch.autograd.grad([{outputs}], {tensor}, gradients)"]
        if "device" in inputs:
            body.insert(0, 'inputs["device"] = device')
        if any(x.name == RANDOM_KEY for x in call.inputs):
            body.insert(0, "torch.manual_seed(0)  # with another key than the run's")
        saved, first = Path(f.name).name, f'repeat("{device}")'
        stays = device.type != "cpu" and any(x.is_cpu for x in tensors_in(inputs))
        place = 'device if device == "cpu" else None' if stays else "device"
        chosen = [f'with rr.use_backend("{repeat.backend}"):', f"    {first}"]
        return [
            f"Its inputs are in {saved}. These lines repeat the call:",
            "",
            "import torch",
            "import reduce_runtime as rr",
            *[f"# Here, import the code that defines {call.operator}."] * ("::" in call.operator),
            "",
            "def repeat(device):",
            f"    inputs, gradients = torch.load({saved!r}, map_location={place})",
            f'    with rr.override(ops="{self._facts["groups"]}", strict=False):',
            *[f"        {line}" for line in body],
            f"    print(device, rr.digest({'result' if gradients else tensor}))",
            "",
            *(chosen if repeat.backend else [first]),
            'with rr.use_backend("cpu"):',
            '    repeat("cpu")',
        ]
