"""Between traced scalars and the flat functions that backends lower."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from reduce_runtime._ir import Function, Node, Op, Type
from reduce_runtime.scalar._value import Scalar, TraceError, convert


def trace(params: Sequence[Type], body: Callable[..., Sequence[Scalar]]) -> Function:
    """Call `body` on one scalar per parameter, and flatten what it returns."""
    arguments = [Scalar(Op.ARG, type, value=number) for number, type in enumerate(params)]
    results = body(*arguments)
    nodes: dict[Node, int] = {}  # equal expressions become one node
    placed: dict[int, int] = {}
    pending = list(reversed(results))
    while pending:
        scalar = pending[-1]
        if waiting := [arg for arg in scalar.args if id(arg) not in placed]:
            pending += reversed(waiting)
            continue
        if scalar.op is Op.ARG and not any(scalar is argument for argument in arguments):
            raise TraceError(
                "a traced value was kept from another call of lift, combine or finish; "
                "carry it in the state instead"
            )
        args = tuple(placed[id(arg)] for arg in scalar.args)
        node = Node(scalar.op, scalar.type, args, scalar.value)
        placed[id(pending.pop())] = nodes.setdefault(node, len(nodes))
    return Function(tuple(params), tuple(nodes), tuple(placed[id(result)] for result in results))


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
