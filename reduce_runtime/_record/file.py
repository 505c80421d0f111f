"""A record's file. docs/digests.md has the format."""

from __future__ import annotations

import codecs
import itertools
import json
import math
import operator
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

MAGIC, VERSION = b"reduce-runtime record ", 1
#: What ends a step. The last is the `REST` of the run, or `CALLS` if the run had nothing else.
OPTIMIZER, MODULE, REST, CALLS = "optimizer", "module", "rest", "calls"
#: It is not stored: the calls that follow the last step of a run that was cut short.
CUT = "cut"
#: These stand among the calls, and have as inputs what a step's digests cover.
WEIGHTS, RESULTS = "(weights)", "(results)"
NOTHING, RANDOM_KEY = "-", "random key"
#: An input of every call, unless it is float32.
DEFAULT_DTYPE = "default dtype"
_FIRST_STEPS = "1-3"


class RecordError(ValueError):
    """A record cannot be read or written."""


class Value(NamedTuple):
    """An input or a result of a call."""

    name: str
    #: A tensor's dtype and shape, or else the value as text.
    outline: str
    #: None if the call does not read the tensor, or it could not be read.
    digest: str | None = ""
    #: The place, among the step's calls, of the last that wrote to its memory.
    origin: int = -1
    #: What the program calls it, and where it came from if that is not one of those calls.
    source: str = ""


class Call(NamedTuple):
    operator: str
    module: str
    line: str
    #: False if its results depend on more than its inputs, such as on other ranks.
    judged: bool
    inputs: Sequence[Value]
    results: Sequence[Value]

    @property
    def key(self) -> tuple[Any, ...]:
        return self.operator, *[value[:3] for value in self.inputs]

    @property
    def place(self) -> str:
        return place_in_words(self.operator, self.module, self.line)


def place_in_words(operator: str, module: str, line: str) -> str:
    return f"{operator}{module and f' in {module}'} at {line}"


class Step(NamedTuple):
    number: int
    kind: str
    #: The digest of the optimizer's gradients and weights.
    weights: str
    #: How many outermost module calls and backward passes `results` covers, or how many `CALLS`.
    covered: int
    results: str
    calls: Sequence[Call] = ()


class Detail:
    """A choice of steps, which are counted from 1."""

    def __init__(self, steps: str | int | Iterable[int] | None) -> None:
        given = _FIRST_STEPS if steps is None else steps
        try:
            if isinstance(steps := given, range) and steps.step == 1 and steps:
                steps = f"{steps[0]}-{steps[-1]}"
            if not isinstance(steps, str):
                numbers = steps if isinstance(steps, Iterable) else [steps]
                steps = ",".join(str(operator.index(n)) for n in numbers) or "none"
            self.text = steps.replace(" ", "")
            parts = {"all": ["1-"], "none": []}.get(self.text, self.text.split(","))
            spans = [re.fullmatch(r"([0-9]+)(-([0-9]*))?", part).groups() for part in parts]  # type: ignore[union-attr]
            self._spans = [(int(a), float(b or math.inf) if to else int(a)) for a, to, b in spans]
            if all(1 <= first <= last for first, last in self._spans):
                return
        except (AttributeError, TypeError):
            pass
        raise ValueError(
            f"detail takes steps, counted from 1, as in 7 or 1-3,10- or all or none; got {given!r}"
        )

    def __contains__(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self._spans)


def path_with_label(path: Path, label: str) -> Path:
    """`run.rank0.rec` for `run.rec`."""
    return path.with_name(f"{path.stem}.{label}{path.suffix}") if label else path


def processes(path: Path) -> list[str]:
    """The ranks and child processes that have a file of their own beside this one."""
    pattern = re.compile(
        rf"{re.escape(path.stem)}\.((?:rank|process)[0-9-]+){re.escape(path.suffix)}"
    )
    found = [pattern.fullmatch(other.name) for other in path.parent.glob("*")]
    return sorted([match[1] for match in found if match], key=lambda name: (len(name), name))


def is_record(path: Path) -> bool:
    if not path.is_file():
        return not path.exists() and bool(processes(path))
    with path.open("rb") as file:
        return file.read(64).removeprefix(codecs.BOM_UTF8).startswith(MAGIC)


class Writer:
    """It holds nothing back, so a killed run loses no step, and a fork repeats no line."""

    checks = False

    def __init__(self, path: Path, process: str, facts: dict[str, Any], overwrite: bool) -> None:
        own, others = path_with_label(path, process), [] if process else processes(path)
        for old in [own, *[path_with_label(path, other) for other in others]]:
            if old.exists() and not overwrite:
                raise FileExistsError(
                    f"{old} exists already; to replace it, pass overwrite=True (--overwrite)"
                )
            if old != own and is_record(old):
                old.unlink()
        self._file, self._sum = own.open("wb" if overwrite else "xb"), 0
        self._file.write(b"%s%d\n" % (MAGIC, VERSION))
        self.facts(facts)

    def _write(self, *lines: str) -> None:
        for line in map(str.encode, lines):
            self._sum = zlib.crc32(line, self._sum)
            self._file.write(b"%08x %s\n" % (self._sum, line))
        self._file.flush()

    def facts(self, changed: dict[str, Any]) -> None:
        self._write(f"facts {json.dumps(changed)}")

    def calls(self, calls: list[Call], repeat: object) -> None:
        self._write(*[f"call {json.dumps(call, separators=(',', ':'))}" for call in calls])

    def step(self, step: Step) -> None:
        self._write(" ".join(map(str, ["step", *step[:5]])))

    def end(self, ending: dict[str, Any], children: object) -> tuple[str, bool]:
        with self._file:
            self._write(f"end {json.dumps(ending)}")
        return f"Recorded in {self._file.name}. {digest_in_words(ending)}", True


def digest_in_words(ending: dict[str, Any]) -> str:
    if ending["digest"]:
        return f"The digest of its {steps_in_words(ending['steps'])} is {ending['digest']}"
    if ending["processes"] and not ending["error"]:
        return f"The digests are those of {', '.join(ending['processes'])}."
    why = "ended early" if ending["error"] else "computed nothing that a record covers"
    return f"It {why}, so it has no digest."


def steps_in_words(count: int) -> str:
    return f"{count:,} step{'s' * (count != 1)}"


class Reader:
    """It tests each line's checksum at once, and then reads a step at a time."""

    def __init__(self, path: Path) -> None:
        self.path, self._count = path, 0
        self.facts: dict[str, Any] = {}
        #: None if the run was killed.
        self.ending: dict[str, Any] | None = None
        try:
            with path.open("rb") as file:
                self._verify(file)
        except OSError as error:
            raise RecordError(f"cannot read {path}: {error.strerror}") from None

    def _verify(self, file: Any) -> None:
        magic = re.fullmatch(
            rb"%s([1-9]\d*)\s*" % MAGIC, file.readline(64).removeprefix(codecs.BOM_UTF8)
        )
        if not magic:
            raise RecordError(f"{self.path} is not a record written by `reduce-runtime run`")
        if int(magic[1]) != VERSION:
            raise RecordError(
                f"{self.path} has format version {int(magic[1])}, but this release reads up to "
                f"{VERSION}; upgrade reduce-runtime"
            )
        total, first, last = 0, b"", b""
        for number, line in enumerate(file, 2):
            if text := line[9:].rstrip():
                total = zlib.crc32(text, total)
            if text and line[:9] == b"%08x " % total:
                self._count, first, last = number, first or text, text
            elif line.strip() and (line.endswith(b"\n") or last.startswith(b"end ")):
                raise RecordError(f"{self.path} is damaged: line {number} fails its checksum")
        if not first:
            raise RecordError(f"{self.path} was cut short within its first lines")
        self.facts = json.loads(first.partition(b" ")[2])
        self.detail = Detail(self.facts["detail"])
        self.ending = json.loads(last[4:]) if last.startswith(b"end ") else None

    def __iter__(self) -> Iterator[Step]:
        """`facts` follows the steps."""
        calls: list[Call] = []
        number = "0"
        with self.path.open(encoding="utf-8", errors="replace", newline="\n") as file:
            for line in itertools.islice(file, 1, self._count):
                if (word := line[9:14]) == "step ":
                    number, kind, weights, covered, results = line[14:].split()
                    yield Step(int(number), kind, weights, int(covered), results, calls)
                    calls = []
                elif word == "call ":
                    *place, inputs, outputs = json.loads(line[14:])
                    place += [[Value(*x) for x in values] for values in (inputs, outputs)]
                    calls.append(Call(*place))
                elif word == "facts":
                    self.facts |= json.loads(line[15:])
        if self.ending is None or self.ending["error"]:
            yield Step(int(number) + 1, CUT, NOTHING, 0, NOTHING, calls)
