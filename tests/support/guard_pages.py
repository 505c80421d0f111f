"""Tensors that end where unreadable memory begins."""

import ctypes
import mmap

import torch

from reduce_runtime._runtime.memory import span


def before_a_guard_page(size):
    """`size` bytes, the next of which crashes the process when touched."""
    length = size + -size % mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, length + mmap.PAGESIZE), dtype=torch.uint8)
    guard = ctypes.c_void_p(memory.data_ptr() + length)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[length - size : length]


def guarded(x):
    memory = before_a_guard_page(span(x.shape, x.stride()) * x.element_size()).view(x.dtype)
    memory.copy_(x.as_strided(memory.shape, [1]))
    return memory.as_strided(x.shape, x.stride())


class GuardedWorkspace:
    def __init__(self, size):
        self.memory = before_a_guard_page(size).fill_(0xA5)
        self.address = self.memory.data_ptr()
