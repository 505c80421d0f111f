"""Cases."""

from collections.abc import Iterator

from reduce_conformance.cases.operations.operation import Operation


def operations() -> Iterator[Operation]:
    yield from ()
