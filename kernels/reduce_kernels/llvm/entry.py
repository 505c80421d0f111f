"""The one way from Python into a kernel.

A *walk* is a function `walk(code, table, workspace, arguments)` that runs a whole launch. It
returns 0, or the status with which torch's pool failed. `arguments` points at the address of each
input and output, which are followed by the call's other numbers.
"""

from __future__ import annotations

from typing import NamedTuple

from reduce_kernels.llvm.builder import CACHE_LINE, WORD, Code, Int, Record, size_of
from reduce_kernels.llvm.threads import ieee_arithmetic


class Header(NamedTuple):
    """What precedes a walk's table."""

    walk: int
    #: The walk ends so soon that releasing the GIL would only add to its time.
    brief: int
    #: The bytes of a workspace that is small enough for the stack, or 0.
    on_stack: int
    #: How many parameters a call may pass, before its other numbers.
    params: int
    #: The table's words. After them come `uses` pairs: a word's index, and the parameter in it.
    words: int
    uses: int


def entry(code: Code, helpers: Int, objects: Int, count: Int) -> Int:
    """METH_FASTCALL: `entry(table, workspace, inputs, outputs, *params, *numbers) -> status`.

    `table` is bytes, and `workspace` has an attribute `address`. `helpers` is the tuple
    `(torch.Tensor.data_ptr, "address")`. In Python, fetching these addresses would take longer
    than a small reduction does. Parameters go into a copy of the table, which threads may share. A
    call that has no other numbers may leave them out.

    The module's option is where a Python tensor holds its C++ one, or 0 to call `data_ptr`.
    """

    def checked(result: Int) -> Int:
        with code.when(result == 0):
            code.leave(0)
        return result

    def helper(k: int) -> Int:
        return code.call("PyTuple_GetItem", helpers, k)

    def number(k: Int) -> Int:
        return code.call("PyLong_AsVoidPtr", code.load(objects + WORD * k))

    def consume(result: Int) -> Int:
        value = code.call("PyLong_AsVoidPtr", checked(result))
        code.call("Py_DecRef", result)
        return value

    table, holder, *groups = (code.load(objects + WORD * k) for k in range(4))
    sizes = [code.call("PySequence_Size", group) for group in groups]
    with code.when((sizes[0] | sizes[1]) < 0):
        code.leave(0)
    arguments = code.allocate((sizes[0] + sizes[1] + count) * WORD)
    to, tensor = code.var(arguments), code.allocate(WORD)
    for group, size in zip(groups, sizes, strict=True):
        with code.when(size > 0), code.loop(size) as k:
            code.store(tensor, checked(code.call("PySequence_GetItem", group, k)))
            failed = code.constant(1)
            if offset := code.module.options:
                failed = code.call("aoti_torch_get_data_ptr", code.load(tensor) + offset, to)
            code.call("Py_DecRef", code.load(tensor))  # its group still holds it
            with code.when(failed & 0xFFFFFFFF != 0):
                code.store(
                    to, consume(code.call("PyObject_VectorcallDict", helper(0), tensor, 1, 0))
                )
            to.set(to + WORD)
    header, thread = Record(Header, code.call("PyBytes_AsString", table)), code.var(0)
    with code.when(count > 4 + header.params), code.loop(count, start=4 + header.params) as k:
        code.store(to, number(k))
        to.set(to + WORD)
    words = code.var(header.at + size_of(Header))
    with code.when((header.params > 0) & (count >= 4 + header.params)):
        copy = code.allocate(header.words * WORD)
        with code.loop(header.words) as k:
            code.store(copy + WORD * k, code.load(words + WORD * k))
        with code.loop(header.uses) as k:
            use = words + WORD * (header.words + 2 * k)
            code.store(copy + WORD * code.load(use), number(4 + code.load(use + WORD)))
        words.set(copy)

    workspace = code.var(code.allocate(header.on_stack + CACHE_LINE).round_up(CACHE_LINE))
    with code.when(header.on_stack == 0):
        workspace.set(consume(code.call("PyObject_GetAttr", holder, helper(1))))
    with code.when(header.brief == 0):
        thread.set(code.call("PyEval_SaveThread"))
    with ieee_arithmetic(code):
        status = code.call(header.walk, words, workspace, arguments)
    with code.when(thread != 0):
        code.call("PyEval_RestoreThread", thread)
    return code.call("PyLong_FromLong", status)


def stores(code: Code, _self: Int, objects: Int, _count: Int) -> Int:
    """METH_FASTCALL: the core's `stores(tensor, width, reach)`, through torch's C interface.

    The module's option is as for `entry`, and is not 0. The tensor must be a plain one.
    """
    handle, found = code.load(objects) + code.module.options, code.allocate(3 * WORD)
    width, reach = (code.call("PyLong_AsVoidPtr", code.load(objects + WORD * k)) for k in (1, 2))
    for k, name in enumerate(("storage_offset", "storage_size", "data_ptr")):
        with code.when(
            code.call(f"aoti_torch_get_{name}", handle, found + WORD * k) & 0xFFFFFFFF != 0
        ):
            code.leave(code.call("PyBool_FromLong", 0))
    offset, size, address = (code.load(found + WORD * k) for k in range(3))
    holds = (reach == 0) | (((offset + reach) * width <= size) & (address != 0))
    return code.call("PyBool_FromLong", code.select(holds, 1, 0))
