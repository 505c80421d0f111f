"""A process to run kernels in, so that one that crashes or hangs takes only its case with it."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from reduce_conformance.run.guarded_call import Fault, Trial, use_threads

_T = TypeVar("_T")

_START_SECONDS = 600


def _serve(connection: Connection, environment: dict[str, str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    os.environ.clear()
    os.environ.update(environment, REDUCE_RUNTIME_QUIET="1")  # the parent shows progress
    use_threads(Trial.threads)
    connection.send_bytes(pickle.dumps((None, None)))
    while True:
        try:
            function, arguments = pickle.loads(connection.recv_bytes())
        except EOFError:
            return
        reply: tuple[Any, Fault | None]
        try:
            reply = function(*arguments), None
        except Fault as fault:
            reply = None, fault
        except Exception as error:
            reply = None, Fault("exception", f"{type(error).__name__}: {error}")
        connection.send_bytes(pickle.dumps(reply))


class Worker:
    """Runs one function at a time. The process starts when it is needed, and again if it dies."""

    def __init__(self, device: str, timeout: float) -> None:
        self.timeout = timeout
        # Forking from a server that has only imported torch replaces a dead worker quickly. But
        # that import may load a vendor's driver, which need not survive a fork.
        method = "forkserver" if device.startswith("cpu") else "spawn"
        self._context: Any = multiprocessing.get_context(method)
        self._process: Any = None
        #: For its user to note what the present process has run.
        self.history: list[Any] = []

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Whatever keeps the function from returning is raised as a Fault."""
        if self._process is None or not self._process.is_alive():
            self._start()
        # Plain pickle: multiprocessing's own would move tensors into shared memory.
        self._connection.send_bytes(pickle.dumps((function, arguments)))
        return self._receive(self.timeout)

    def _start(self) -> None:
        self._context.set_forkserver_preload(["reduce_conformance.run.runner"])
        self._connection, theirs = self._context.Pipe()
        process = self._context.Process(target=_serve, args=(theirs, dict(os.environ)))
        process.start()
        self._process = process
        theirs.close()
        self._receive(_START_SECONDS)

    def _receive(self, timeout: float) -> Any:
        process = self._process
        if not wait([self._connection, process.sentinel], timeout):
            self.stop(patience=0)
            raise Fault("hang", f"no result after {timeout:g} s")
        try:
            if not self._connection.poll():
                raise EOFError
            value, fault = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            self.stop()
            code = process.exitcode
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise Fault("crash", f"the process died: {how}") from None
        if fault is not None:
            if fault.check == "exception":
                self.stop()
            raise fault
        return value

    def stop(self, patience: float = 5) -> None:
        process, self._process, self.history = self._process, None, []
        if process is not None:
            self._connection.close()
            process.join(patience)
            process.kill()
            process.join()

    def interrupt(self) -> None:
        """From another thread: end the call in progress."""
        if process := self._process:
            process.kill()
