"""Which line of the program made the call that is running."""

from __future__ import annotations

import os
import sys
import traceback

from reduce_runtime import _private

_LIBRARIES = tuple(
    os.path.dirname(sys.modules[name].__file__ or "") + os.sep
    for name in ("torch", "reduce_runtime")
)


def caller() -> tuple[str, str]:
    """The running autograd node or the innermost module, and the innermost line outside torch."""
    node = _private.autograd_node()
    within, stacks = node.name() if node else "", [sys._getframe()]
    if node:  # A device's backward pass has a thread of its own, while the program's thread waits.
        waiting = _private.run_backward.__code__
        for top in sys._current_frames().values():
            stacks += [frame for frame, _ in traceback.walk_stack(top) if frame.f_code is waiting]
    for stack in stacks:
        for frame, number in traceback.walk_stack(stack):
            if not within and frame.f_code.co_name == "forward" and "self" in frame.f_locals:
                within = type(frame.f_locals["self"]).__name__
            if not frame.f_code.co_filename.startswith(_LIBRARIES):
                return within, f"{frame.f_code.co_filename}:{number}"
    return within, "a thread of torch's"
