"""The corpus as pytest items. Nothing registers this plugin, so it loads only when named:

pytest -p reduce_conformance.pytest_plugin --conform NAME
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pytest
import torch

from reduce_conformance.cases import corpus
from reduce_conformance.cases.case import Case
from reduce_conformance.report import render
from reduce_conformance.run import runner
from reduce_conformance.run.workers import Worker


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("reduce-runtime conformance").addoption
    add("--conform", action="append", default=[], metavar="BACKEND", help="add its cases")
    add("--conform-device", metavar="DEVICE", help="where the tensors lie")
    add("--conform-quick", action="store_true", help="only the short corpus")
    add("--conform-large", action="store_true", help="also the cases past 32-bit offsets")
    add(
        "--conform-require",
        action="append",
        default=[],
        metavar="WHAT",
        help="what fails if it is unsupported, instead of being skipped (default: float32)",
    )


class _Backend(pytest.Collector):
    def __init__(self, *, backend: str, **node: Any) -> None:
        super().__init__(**node)
        option = self.config.option
        try:
            self.required = runner.Required.parse(option.conform_require)
            installed, self.target = runner.available_target(backend, option.conform_device)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
        limits = installed.limits(torch.device(self.target.device))
        self.cases = corpus.cases(option.conform_quick, option.conform_large, limits)
        self.worker = Worker(self.target.device, runner.TIMEOUT)
        #: The reductions that have had a failure shrunk.
        self.shown: set[str] = set()

    def collect(self) -> Iterator[pytest.Item]:
        for case in self.cases:
            yield _Case.from_parent(self, name=case.id, case=case, owner=self)

    def teardown(self) -> None:
        self.worker.stop()


class _Case(pytest.Item):
    def __init__(self, *, case: Case, owner: _Backend, **node: Any) -> None:
        super().__init__(**node)
        self.case, self.owner = case, owner

    def runtest(self) -> None:
        case, owner = self.case, self.owner
        earlier = owner.worker.history.copy()
        result = runner.run_case(case, owner.target, owner.worker, owner.required)
        if result.outcome == "unsupported":
            pytest.skip(f"unsupported: {result.reason}")
        if result.outcome == "fail":
            result = runner.with_example(
                case, result, owner.target, owner.worker, owner.shown, earlier
            )
            pytest.fail(render.describe(result), pytrace=False)

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, f"{self.owner.target.backend}: {self.name}"


@pytest.hookimpl(tryfirst=True)  # before -k and --deselect choose among the items
def pytest_collection_modifyitems(session: pytest.Session, items: list[pytest.Item]) -> None:
    for backend in dict.fromkeys(session.config.option.conform):
        name = f"conform[{backend}]"
        items += session.genitems(
            _Backend.from_parent(session, name=name, nodeid=name, backend=backend)
        )
