"""Capturing the device's work in a graph, and replaying it on the same memory."""

import contextlib
import functools

from stand_in import shim

#: The graph that is being captured. Unlike a card's, it takes the work of every stream.
current = None


def _replay_nodes(first, stop):
    if error := shim.library.replay(first, stop):
        raise RuntimeError(error.decode())


class Graph:
    """`torch.cuda.CUDAGraph`. The shim keeps torch's calls, and this keeps ours between them."""

    def __init__(self, *args, **kwargs):
        self._steps, self._first, self._stop = [], 0, 0

    def capture_begin(self, *args, **kwargs):
        global current
        if current is not None:
            raise RuntimeError("a capture is already under way")
        self.reset()
        current = self
        self._first = self._stop = shim.library.captured_nodes()
        shim.library.set_capturing(True)

    def add(self, step):
        first, self._stop = self._stop, shim.library.captured_nodes()
        self._steps += [functools.partial(_replay_nodes, first, self._stop), step]

    def capture_end(self):
        global current
        self.add(lambda: None)
        current = None
        shim.library.set_capturing(False)

    def replay(self):
        for step in self._steps if shim.state.computes else ():
            step()

    def pool(self):
        return 0, 0

    def reset(self, drop_nodes=shim.library.drop_nodes):
        drop_nodes(self._first, self._stop)
        self._steps = []

    __del__ = reset


@contextlib.contextmanager
def capturing(graph=None, *args, **kwargs):
    """`torch.cuda.graph`. A wait raises, and nothing has been computed until `replay()`."""
    graph = graph or Graph()
    graph.capture_begin()
    try:
        yield graph
    finally:
        graph.capture_end()
