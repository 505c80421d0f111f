"""Real gloo processes on the loopback interface, which run many checks each."""

import functools
import gc
import inspect
import multiprocessing
import os
import runpy
import traceback
import uuid
from multiprocessing.connection import wait

import torch
import torch.distributed as dist


class Ranks:
    def __init__(self, size, folder):
        self.size, self.folder, self.pipes, self.processes = size, folder, [], []

    def run(self, size, function, *arguments, may_die=False):
        """`function(group, *arguments)` on the last `size` ranks; what each returned, in order.

        Taking the last makes a rank in the group differ from its rank in the world.
        """
        pipes, replies = (self.pipes or self._start())[-size:], {}
        path = inspect.getfile(inspect.unwrap(function))
        try:
            for pipe in pipes:
                pipe.send((size, path, function.__name__, arguments))
            while waiting := [pipe for pipe in pipes if pipe not in replies]:
                ready = wait(waiting, 240)
                assert ready, f"ranks {list(map(pipes.index, waiting))} hang"
                try:
                    passed, replies[ready[0]] = ready[0].recv()
                except EOFError:
                    passed, replies[ready[0]] = may_die, "it died"
                assert passed, f"rank {pipes.index(ready[0])}: {replies[ready[0]]}"
        except BaseException:
            self.close()  # the others may be waiting for it
            raise
        return [replies[pipe] for pipe in pipes]

    def _start(self):
        # Forked from one clean process, so that torch is imported once and its pool is unused.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "reduce_runtime.distributed", "pytest"])
        store = self.folder / uuid.uuid4().hex
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, self.size, store)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()
        return self.pipes

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.pipes, self.processes = [], []


def _serve(pipe, rank, size, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    gc.set_threshold(100_000)  # as in conftest.py
    dist.init_process_group("gloo", store.as_uri(), world_size=size, rank=rank)
    groups = {n: dist.new_group(list(range(size - n, size))) for n in range(1, size)}
    load = functools.cache(runpy.run_path)
    while True:
        members, path, name, arguments = pipe.recv()
        try:
            pipe.send((True, load(path)[name](groups.get(members), *arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
