"""Between traced scalars and the flat functions that backends lower."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from reduce_runtime.scalar._derivative import in_order
from reduce_runtime.scalar._ir import Function, Node, Op, Type
from reduce_runtime.scalar._value import Scalar, TraceError, convert

#: The most operations in one traced function. The time to compile grows in step with them.
MOST_NODES = 1_000_000


class _Origin(tuple[Scalar, ...]):
    """An argument's empty `args`, as a unique object.

    `with_derivative` copies a scalar but shares its `args`, so `flatten` can still tell which
    trace the copy of an argument belongs to.
    """


def argument(number: int, type: Type) -> Scalar:
    return Scalar(Op.ARG, type, _Origin(), number)


def trace(params: Sequence[Type], body: Callable[..., Sequence[Scalar]]) -> Function:
    """Call `body` on one scalar per parameter, and flatten what it returns."""
    arguments = [argument(number, type) for number, type in enumerate(params)]
    nodes, results = flatten(body(*arguments), arguments)
    return Function(tuple(params), nodes, results)


def flatten(
    results: Sequence[Scalar], arguments: Sequence[Scalar]
) -> tuple[tuple[Node, ...], tuple[int, ...]]:
    """Nodes in the order of evaluation, and the position of each result among them."""
    nodes: dict[Node, int] = {}  # equal expressions become one node
    placed: dict[int, int] = {}
    origins = {id(x.args) for x in arguments}
    for scalar in in_order(results, lambda scalar: scalar.args):
        if scalar.op is Op.ARG and id(scalar.args) not in origins:
            raise TraceError(
                "a traced value was kept from another call of a traced function; carry it in "
                "the state, or pass it as an input"
            )
        args = tuple([placed[id(arg)] for arg in scalar.args])
        node = Node(scalar.op, scalar.type, args, scalar.value)
        placed[id(scalar)] = nodes.setdefault(node, len(nodes))
        if len(nodes) > MOST_NODES:
            raise TraceError(
                f"a traced function may have {MOST_NODES:,} operations, and this one has more; "
                "pass its constants as an input tensor, or cut it into several calls"
            )
    return tuple(nodes), tuple(placed[id(result)] for result in results)


def inline(function: Function, *arguments: Scalar) -> list[Scalar]:
    """Replay `function` on other scalars. An int64 may stand in for an index."""
    values: list[Scalar] = []
    for node in function.nodes:
        args = tuple(values[arg] for arg in node.args)
        if node.op is Op.ARG:
            values.append(arguments[node.value])
        elif node.op is Op.CONVERT:
            values.append(convert(args[0], node.type))
        else:
            type = args[1].type if node.op is Op.SELECT else node.type
            values.append(Scalar(node.op, type, args, node.value))
    return [values[result] for result in function.results]
