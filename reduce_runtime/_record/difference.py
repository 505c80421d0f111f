"""Where two runs part. Calls are matched by their content, since their order may differ."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from reduce_runtime._record import file
from reduce_runtime._record.file import CALLS, CUT, OPTIMIZER, REST, Call, Step, Value

_ENDINGS = {
    OPTIMIZER: "ends this step with an optimizer's step",
    file.MODULE: "ends this step with a module's call",
    REST: "has ended",
    CALLS: "calls no module and no optimizer",
}
_LISTED = 4

Pair = tuple[Value | None, Value | None]


class Difference(NamedTuple):
    step: int
    #: What differs in the step as a whole. "{0}" and "{1}" stand for the runs.
    what: str
    #: The first call that differs, in each run, if the step has detail in both.
    calls: tuple[Call, ...] = ()
    #: Its inputs are equal.
    at_fault: bool = False
    #: Each run's calls in the step.
    around: tuple[Sequence[Call], ...] = ()


class Matcher:
    """Finds, for the calls of one run, a call of the other with equal inputs and other results."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._alike: dict[Any, list[Call]] = {}
        self._met: Counter[Any] = Counter()
        for call in calls:
            self._alike.setdefault(call.key, []).append(call)

    def contradiction(self, call: Call) -> Call | None:
        if not (call.judged and (alike := self._alike.get(key := call.key))):
            return None
        other = alike[min(self._met[key], len(alike) - 1)]
        self._met[key] += 1
        return other if other.judged and differing(other.results, call.results, True) else None


def paired(ours: Sequence[Value], theirs: Sequence[Value]) -> list[Pair]:
    """The values of two calls, by their names. A call may have several random keys."""
    pairs: dict[tuple[str, int], list[Value | None]] = {}
    for side, values in enumerate((ours, theirs)):
        met: Counter[str] = Counter()
        for x in values:
            met[x.name] += 1
            pairs.setdefault((x.name, met[x.name]), [None, None])[side] = x
    return [(a, b) for a, b in pairs.values()]


def differ(a: Value | None, b: Value | None) -> bool:
    return not (a and b and a[1:3] == b[1:3])


def differing(ours: Sequence[Value], theirs: Sequence[Value], known: bool = False) -> list[Pair]:
    """With `known`, only of the values that have a digest in both calls."""
    pairs = [pair for pair in paired(ours, theirs) if differ(*pair)]
    return [pair for pair in pairs if not known or all(x and x.digest for x in pair)]


def _content(call: Call) -> tuple[Any, ...]:
    return call.key, *[x[1:3] for x in call.results]


def _suspects(calls: Sequence[Call], others: Sequence[Call], roots: str | None) -> list[Call]:
    """The calls that the other run lacks, and that lead to a value which it lacks, in order.

    With `roots`, the way starts only at the calls of that name. So logging is left out, and so is
    whatever still ends in the same value.
    """
    known = {x.digest for call in others for x in (*call.inputs, *call.results)}
    shared = set(map(_content, others))
    if roots:
        pending = [k for k, call in enumerate(calls) if call.operator == roots]
    else:
        read = {x.origin for call in calls for x in call.inputs}
        pending = [
            k
            for k, call in enumerate(calls)
            if any(x.digest not in known if x.digest else k not in read for x in call.results)
            and _content(call) not in shared
        ]
    seen, found = set(pending), []
    while pending:
        call = calls[number := pending.pop()]
        is_new = _content(call) not in shared
        found += [number] * is_new
        causes = [x for x in call.inputs if x.digest and x.digest not in known]
        # The memory that a call writes may hold an earlier call's results too.
        written = {x.name for x in call.results}
        inputs = [
            *(causes or (call.inputs if is_new else ())),
            *[x for x in call.inputs if x.name in written],
        ]
        new = list({x.origin for x in inputs if x.origin >= 0} - seen)
        pending += new
        seen.update(new)
    return [calls[k] for k in sorted(found)]


def _form(call: Call) -> tuple[Any, ...]:
    """An optimizer's `add_` is not a gradient's."""
    return (
        call.operator,
        call.module.endswith(".step"),
        "Backward" in call.module or "::" in call.module,
    )


def _first_pair(ours: list[Call], theirs: list[Call]) -> tuple[Call, ...]:
    """The earliest call that both runs make. One that only one run makes is named as an origin."""
    ranks = [{_form(x): k for k, x in reversed(list(enumerate(s)))} for s in (ours, theirs)]
    common = [form for form in ranks[0] if form in ranks[1]]
    if not common:
        return ()
    form = min(common, key=lambda form: (ranks[0][form] + ranks[1][form], ranks[1][form]))
    second = theirs[ranks[1][form]]

    def likeness(call: Call) -> tuple[bool, int]:
        return call.module == second.module, -len(differing(call.inputs, second.inputs))

    return max([call for call in ours if _form(call) == form], key=likeness), second


def _first_to_meet(pair: tuple[Call, ...], around: Sequence[Sequence[Call]]) -> tuple[Call, ...]:
    """An earlier call may have read the same differing values, and rounded the difference away."""
    pairs = differing(pair[0].inputs, pair[1].inputs, True) if pair else []
    twins = {b.digest: a.digest for a, b in pairs if a and b}
    ours = {call.key: call for call in reversed(around[0])}
    for call in around[1][: around[1].index(pair[1])] if twins else ():
        inputs = [x._replace(digest=twins.get(x.digest, x.digest)) for x in call.inputs]
        twin = ours.get(call._replace(inputs=inputs).key)
        if twin and inputs != list(call.inputs) and twin.module == call.module:
            return twin, call
    return pair


def _is_logging(calls: list[Call]) -> bool:
    """Whether these calls make tensors into a few numbers, and leave nothing else."""

    def is_number(value: Value) -> bool:
        return value.digest == "" or value.outline.endswith(("[]", "[1]"))

    read = {x.digest for call in calls for x in call.inputs}
    left = [x for call in calls for x in call.results if x.digest not in read or not x.digest]
    return all(map(is_number, left)) and not all(is_number(x) for c in calls for x in c.inputs)


def _without_digests(a: Step, b: Step) -> Difference | None:
    """Calls that one run makes beside all of the other's may be logging, as after the last step."""
    sides, around = [(a.calls, b.calls), (b.calls, a.calls)], (a.calls, b.calls)
    suspects = [_suspects(ours, theirs, None) for ours, theirs in sides]
    for k, (ours, theirs) in enumerate(sides if any(suspects) else ()):
        shared = set(map(_content, theirs))
        suspects[k] = suspects[k] or [x for x in ours if x.results and _content(x) not in shared]
    if all(suspects):
        pair = _first_pair(*suspects) or (suspects[0][0], suspects[1][0])
        return Difference(a.number, "each run has calls that the other lacks", pair, False, around)
    for k, extra in enumerate(suspects if a.kind == CALLS else ()):
        if extra and not _is_logging(extra):
            place = extra[0].place.replace("{", "{{").replace("}", "}}")
            return Difference(a.number, f"only {{{k}}} goes on to {place}")
    return None


def between(a: Step, b: Step) -> Difference | None:
    """For two steps of one number."""
    around, detailed = (a.calls, b.calls), bool(a.calls and b.calls)
    matcher = Matcher(a.calls if detailed else ())
    for call in b.calls if detailed else ():
        if other := matcher.contradiction(call):
            return Difference(a.number, "", (other, call), True, around)
    if CUT in (a.kind, b.kind):
        return None
    if a.kind != b.kind:
        return Difference(a.number, f"{{0}} {_ENDINGS[a.kind]}, and {{1}} {_ENDINGS[b.kind]}")
    comparable = a.covered == b.covered or (a.kind != OPTIMIZER and a.covered and b.covered)
    if a.weights != b.weights:
        what, roots = "the gradients or the new weights differ", file.WEIGHTS
    elif a.kind in (REST, CALLS) and detailed and (a.kind == CALLS or a.results == b.results):
        return None if a.kind == CALLS and a.results == b.results else _without_digests(a, b)
    elif (comparable or a.kind == CALLS) and a.results != b.results:
        what, roots = "the results differ", file.RESULTS
    else:
        return None
    suspects = [_suspects(x.calls, y.calls, roots) for x, y in ((a, b), (b, a))]
    return Difference(a.number, what, _first_to_meet(_first_pair(*suspects), around), False, around)


def source_of(value: Value | None, calls: Sequence[Call]) -> str:
    """Where an input came from, in words."""
    if value is None:
        return "not given"
    if value.digest == "":
        return value.outline + f", from a generator with {value.source}" * bool(value.source)
    origin = f"from {calls[value.origin].place}" if 0 <= value.origin < len(calls) else ""
    origin += ", which reads other ranks' data" * bool(origin and not calls[value.origin].judged)
    if not (origin or "from " in value.source):
        origin = "which no recorded operator wrote"
    return ", ".join(filter(None, [value.outline, value.source, origin]))


def _shapes(values: Iterable[Value]) -> str:
    shapes = [f"{x.name} {x.outline}" for x in values if x.digest != ""]
    return ", ".join(shapes[: 2 * _LISTED]) + ", ..." * bool(shapes[2 * _LISTED :]) or "none"


def in_words(difference: Difference, names: Sequence[str]) -> list[str]:
    step, what, calls, at_fault, around = difference
    lines = [f"The runs part in step {step:,}{what and ': '}{what.format(*names)}."]
    if not calls:
        return lines
    a, b = calls
    inputs = differing(a.inputs, b.inputs)
    if at_fault:
        lines.append(f"{b.operator} is at fault: it gave another result for equal inputs.")
    elif a.operator != b.operator:
        lines.append(f"{names[0]} calls {a.operator} where {names[1]} calls {b.operator}.")
    elif not b.results:
        lines.append("No operator that both runs call differs, so the cause lies in these values.")
    elif inputs:
        lines.append(f"{b.operator} is the first operator that differs. It was given other inputs.")
    else:
        lines.append(
            f"{b.operator} is the first operator that differs. Its inputs are equal here, but it "
            "depends on more, such as other ranks' data."
        )
    for title, field in [("module", "module"), ("line", "line")]:
        values = [getattr(call, field) or "none" for call in calls]
        both = ", ".join(f"{value} in {name}" for name, value in zip(names, values, strict=True))
        lines.append(f"    {title:8}{values[0] if values[0] == values[1] else both}")
    if b.results:
        lines += [f"    inputs  {_shapes(b.inputs)}", f"    results {_shapes(b.results)}"]
    pairs = differing(a.results, b.results, True) if at_fault else inputs
    for pair in pairs[:_LISTED] if a.operator == b.operator else ():
        lines.append(f"  {next(filter(None, pair)).name} differs:")
        for name, value, others in zip(names, pair, around, strict=True):
            source = value.outline if at_fault and value else source_of(value, others)
            lines.append(
                f"    {name}: {f'{value.digest} ' if value and value.digest else ''}{source}"
            )
    return lines + [f"  So do {len(pairs) - _LISTED:,} more."] * (len(pairs) > _LISTED)
