"""A suite: cases to time, and the targets that their results are held to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any, TypeAlias

from reduce_runtime._bench.case import Case, Result
from reduce_runtime._bench.measure import Bench


@dataclass(frozen=True)
class Verdict:
    name: str
    measured: float
    target: float
    met: bool
    #: The case that gave a worst figure.
    case: str = ""

    @property
    def detail(self) -> str:
        return f"{self.measured:.3g} (target {self.target:g})  {self.case}".rstrip()


#: A target gives no verdict if none of its cases was run.
Target: TypeAlias = Callable[[Sequence[Result]], Iterable[Verdict]]
_Cases: TypeAlias = Callable[[Bench], Iterable[Case]]
_Figure: TypeAlias = Callable[[Result], float]
_Where: TypeAlias = Callable[[Result], bool] | None


@dataclass(frozen=True)
class Suite:
    name: str
    summary: str
    cases: _Cases = lambda bench: ()
    #: By the backend's name. `gpu-check` runs every suite that has targets for its backends.
    targets: Mapping[str, Sequence[Target]] = field(default_factory=dict)
    #: Figures that come from no case, by name, and the most that some of them may be.
    figures: Callable[[Bench], dict[str, float]] | None = None
    ceilings: Mapping[str, float] = field(default_factory=dict)

    def judge(
        self, backend: str, results: Sequence[Result], figures: Mapping[str, float] | None = None
    ) -> Iterator[Verdict]:
        for target in self.targets.get(backend, ()):
            yield from target(results)
        for name, figure in (figures or {}).items():
            if most := self.ceilings.get(name):
                yield Verdict(name, figure, most, figure <= most)


def suite(
    name: str, summary: str, *cpu: Target, **others: Sequence[Target]
) -> Callable[[_Cases], Suite]:
    """Decorates the function that lists the cases. Keywords give other backends' targets."""
    targets = {key.replace("_", "-"): some for key, some in {"cpu": cpu, **others}.items() if some}
    return lambda cases: Suite(name, summary, cases, targets)


def having(**fields: Collection[Any]) -> Callable[[Result], bool]:
    """Selects the cases in which each named field has one of these values."""
    return lambda result: all(getattr(result.case, key) in some for key, some in fields.items())


def _bound(worse: Any, name: str, bound: float, where: _Where, figure: _Figure) -> Target:
    def judge(results: Sequence[Result]) -> Iterator[Verdict]:
        if worst := worse(filter(where, results), key=figure, default=None):
            met = worse(figure(worst), bound) == bound
            yield Verdict(name, figure(worst), bound, met, str(worst.case))

    return judge


def at_least(
    name: str, least: float, where: _Where = None, figure: _Figure = Result.ratio
) -> Target:
    return _bound(min, name, least, where, figure)


def at_most(name: str, most: float, where: _Where = None, figure: _Figure = Result.cost) -> Target:
    return _bound(max, name, most, where, figure)


def beside_torch(
    name: str, where: _Where = None, *, mean: float | None = None, worst: float | None = None
) -> Target:
    """Least values for our speed over torch's: its geometric mean, and its worst."""

    def judge(results: Sequence[Result]) -> Iterator[Verdict]:
        if mean is not None and (ratios := [result.ratio() for result in filter(where, results)]):
            measured = geometric_mean(ratios)
            yield Verdict(f"{name}: geometric mean, times torch", measured, mean, measured >= mean)
        if worst is not None:
            yield from at_least(f"{name}: worst, times torch", worst, where)(results)

    return judge


def share_of(peer: str, name: str, least: float, where: Callable[[Result], bool]) -> Target:
    """The least share of the speed of a bare "read", "copy" or "peak", where that was timed."""
    name = f"{name}: worst share of {peer}"
    return at_least(name, least, lambda r: peer in r.seconds and where(r), lambda r: r.ratio(peer))
