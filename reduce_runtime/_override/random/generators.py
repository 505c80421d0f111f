"""Every generator of torch's as the CPU generator that draws for it.

All that decides a number lies in torch's generators. What is kept here only saves time, or notices
that a program has restored a device's state without the CPU's.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Generator, Tensor, default_generator

from reduce_runtime import _private
from reduce_runtime._ops.random.threefry import signed
from reduce_runtime._override.audit import ledger, watch
from reduce_runtime._runtime.capture import is_capturing
from reduce_runtime._runtime.registry import BackendError

_T = TypeVar("_T")

#: A device's offset must be a multiple of this, so it counts each word so often.
_UNIT = 4
#: This bit of an offset says that its generator drew from the CPU's stream. A copy keeps it.
_SHARING = 1 << 60
#: How many states, of 5 KB, each cache holds. A twin's is kept once in so many words.
_KEPT = 1024
#: Skipping this many words takes about a minute.
_MOST_WORDS = 2**33
_OWN_SEED = (
    "a device's default generator has a seed of its own, or was seeded again alone, which a "
    "machine without that device ignores; call only torch.manual_seed, or pass generator="
)
_RESTORED = "it restored or copied a device's default random state without the CPU's"


class NoStream(RuntimeError):
    """No numbers would keep the promise, and torch's would not either."""


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    cache.pop(key, None)
    cache[key] = value
    if len(cache) > _KEPT:
        del cache[next(iter(cache))]


def _at(state: Tensor) -> Generator:
    return Generator().set_state(state)


def _skip(generator: Generator, words: int) -> Generator:
    for done in range(0, words, 1 << 16):
        count = min(words - done, 1 << 16)
        torch.empty(count, dtype=torch.int32, device="cpu").random_(generator=generator)
    return generator


#: By a seed and a stretch of its words: a position in that stretch, and the state there.
_twins: dict[tuple[int, int], tuple[int, Tensor]] = {}


def _twin(seed: int, position: int) -> Generator:
    """The CPU generator that has given so many words since it got this seed."""
    place = seed, position // _KEPT
    start, state = _twins.get(place, (position + 1, None))
    if state is not None and start <= position:
        return _skip(_at(state), position - start)
    earlier = [found for (of, _), found in _twins.items() if of == seed and found[0] <= position]
    fresh = 0, Generator().manual_seed(seed).get_state()
    start, state = max(earlier, key=lambda found: found[0], default=fresh)
    if position - start > _MOST_WORDS:
        raise NoStream(
            f"a generator's offset of {position * _UNIT:,} is past the {_MOST_WORDS * _UNIT:,} "
            "that can be replayed from its seed; give it a new seed"
        )
    twin = _skip(_at(state), position - start)
    _remember(_twins, place, (position, twin.get_state()))
    return twin


def _with_twin(generator: Generator, draw: Callable[[Generator], _T], words: Sequence[int]) -> _T:
    seed, position = generator.initial_seed(), generator.get_offset() // _UNIT
    twin = _twin(seed, position)
    before, result = twin.get_state(), draw(twin)
    for count in words:
        if not words[1:] or torch.equal(_skip(_at(before), count).get_state(), twin.get_state()):
            generator.set_offset((position + count) * _UNIT)
            return result
    raise BackendError("this torch's CPU kernel takes an unknown number of random words")


def _mark(generator: Generator) -> int:
    return hash(generator.get_state().numpy().tobytes())


@functools.lru_cache(maxsize=16)
def _fresh_mark(seed: int) -> int:
    return _mark(Generator().manual_seed(seed))


def _has_moved() -> bool:
    return _mark(default_generator) != _fresh_mark(default_generator.initial_seed())


class _Shared:
    """The CPU's default stream, which the default generators of a kind of device draw from too.

    Each of their draws moves an offset by one unit. Their *position* is the sum of the offsets.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        #: The seeds that the system gave to the devices.
        self.unseeded: set[int] = set()
        #: The CPU's state and the position after the last draw.
        self.mark, self.position = 0, 0
        #: The positions that can go with the CPU's state, now and in earlier ones. None is any.
        self.fitting: frozenset[int] | None = None
        self.fitted: dict[int, frozenset[int]] = {}
        #: By a device's seed and offset, the CPU's state before the draw from there.
        self.history: dict[Any, Tensor] = {}
        _private.when_initialized(module, self._note_seeds)

    def _note_seeds(self) -> None:
        """The system gives 53 bits. A shorter or longer seed was set before the override."""
        seeds = [generator.initial_seed() for generator in self.module.default_generators]
        self.unseeded.update(seed for seed in seeds if 2**32 <= seed < 2**53)

    def _position(self) -> int:
        return sum([one.get_offset() % _SHARING for one in self.module.default_generators])

    def on_get_state(self, get_state: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Before a device's first draw, a copy of its state would pass for a fresh generator."""
        get_state(*args, **kwargs)  # which makes the generators
        for one in self.module.default_generators if _has_moved() else ():
            if one.initial_seed() == default_generator.initial_seed():
                one.set_offset(one.get_offset() | _SHARING)
        return get_state(*args, **kwargs)

    def replay(self, generator: Generator, draw: Callable[[Generator], _T]) -> _T:
        offset = generator.get_offset()
        state = self.history.get(
            (generator.device.index or 0, generator.initial_seed(), offset % _SHARING)
        )
        if state is None:
            raise NoStream(
                f"the default random state of {generator.device} was set or copied without the "
                "CPU's. While both have one seed they share a stream, so also restore "
                "torch.get_rng_state(), or set a seed"
            )
        ledger.doubt(_RESTORED)
        result = draw(_at(state))
        generator.set_offset(offset + _UNIT | _SHARING)
        return result

    def resume(self) -> None:
        """Outside an override, torch's own kernels may have drawn."""
        ready = self.module.is_initialized() and not self.module.is_current_stream_capturing()
        position = self._position() if ready else self.position
        if position > self.position or _mark(default_generator) != self.mark:
            self.mark, self.position = _mark(default_generator), position
            self.fitting = frozenset([position])
            self._note_state()

    def _note_state(self) -> None:
        self.mark = _mark(default_generator)
        if self.fitting is None:
            self.fitted.pop(self.mark, None)
        else:
            _remember(self.fitted, self.mark, self.fitting | self.fitted.get(self.mark, set()))

    def draw(self, generator: Generator, draw: Callable[[Generator], _T]) -> _T:
        if (mark := _mark(default_generator)) != self.mark:  # the program has set the CPU's state
            known = self.fitted.get(mark)
            if not _has_moved():
                known = frozenset([0, *(known or ())])
            self.mark, self.fitting = mark, known and known | {self.position}
        if generator is default_generator:
            result = draw(generator)
            self._note_state()
            return result
        position, offset = self._position(), generator.get_offset() % _SHARING
        unseen = any(one.outside or one.passed_on or not one.audit for one in ledger.active)
        if not (position in (self.fitting or [position]) or (unseen and position > self.position)):
            return self.replay(generator, draw)
        place = generator.device.index or 0, generator.initial_seed(), offset
        _remember(self.history, place, default_generator.get_state())
        self.fitting = frozenset([position])
        self._note_state()
        result, self.position = draw(default_generator), position + _UNIT
        self.fitting = frozenset([self.position])
        self._note_state()
        generator.set_offset(offset + _UNIT | _SHARING)
        return result


_lock = threading.RLock()
_shared: _Shared | None = None
#: The last seed for a device's default generator, and whether the CPU's began anew with it.
_seeding: tuple[int, bool] | None = None


def _after_fork() -> None:
    global _lock, _shared
    _lock, _shared = threading.RLock(), None


os.register_at_fork(after_in_child=_after_fork)


def _on_seed(manual_seed: Callable[..., Any], seed: Any) -> Any:
    global _seeding
    result, seed = manual_seed(seed), int(seed) % 2**64
    for_all = sys._getframe(2).f_globals.get("__name__") == "torch.random"
    _seeding = seed, for_all or (seed == default_generator.initial_seed() and not _has_moved())
    return result


def begin(undo: contextlib.ExitStack, device_types: set[str]) -> None:
    global _shared, _seeding
    _seeding = None
    for kind in sorted({"cuda", *device_types}):
        if hasattr(module := getattr(torch, kind, None), "default_generators"):
            watch.wrap(undo, module, "manual_seed", _on_seed)
            watch.wrap(undo, module, "manual_seed_all", _on_seed)
            if kind in device_types:
                _shared = _shared if _shared and _shared.module is module else _Shared(module)
                watch.wrap(undo, module, "get_rng_state", _shared.on_get_state)
    if _shared:
        _shared.resume()


def on_host(
    device: torch.device,
    generator: Generator | None,
    draw: Callable[[Generator], _T],
    words: Sequence[int],
) -> _T:
    """Draw for a tensor on this device. `draw` takes one of these numbers of 32-bit words."""
    if generator is not None and generator.device.type != device.type:
        raise RuntimeError(
            f"Expected a '{device.type}' device type for generator but found "
            f"'{generator.device.type}'"
        )
    if ledger.thread.keys is not None:
        draw = functools.partial(_noted, ledger.thread.keys, draw)
    with _lock:
        shared: Any = _shared
        defaults = [default_generator]
        if _shared and getattr(torch, device.type, None) is _shared.module:
            defaults = shared.module.default_generators
        if generator is None:
            generator = defaults[0] if defaults[0] is default_generator else defaults[device.index]
        # A kernel gets another Python object than the program gave.
        address = _private.generator_pointer.__get__
        default = next((one for one in defaults if address(one) == address(generator)), None)
        seed, common = generator.initial_seed(), default_generator.initial_seed()
        shares = seed == common or (seed, True) == _seeding or (shared and seed in shared.unseeded)
        if default is not None and shares:
            result = shared.draw(default, draw) if shared else draw(generator)
        elif generator.device.type == "cpu":
            result = draw(generator)
        elif shared and generator.get_offset() & _SHARING:
            result = shared.replay(generator, draw)
        else:
            result = _with_twin(generator, draw, words)
        ledger.count_draw(default_generator if default is not None and shares else generator)
    if default is not None and not (shares and (_seeding is None or _seeding[1])):
        ledger.doubt(_OWN_SEED)
    return result


def check_not_captured(device: torch.device) -> None:
    if device.type != "cpu" and is_capturing(device):
        raise BackendError("a captured graph would repeat its random numbers on each replay")


def _key(generator: Generator) -> int:
    """A CPU generator's words ignore the high half of its seed, which a GPU's do not."""
    drawn = torch.empty((), dtype=torch.int64, device="cpu")
    high = signed(generator.initial_seed() >> 32 << 32)
    return int(drawn.random_(-(2**63), None, generator=generator)) ^ high


def peek(generator: Generator) -> tuple[Any, int]:
    """What decides its next draw, and its seed. The generator does not move."""
    on_cpu = generator.device.type == "cpu"
    seed = generator.initial_seed()
    return _key(_at(generator.get_state())) if on_cpu else (seed, generator.get_offset()), seed


def _noted(keys: list[Any], draw: Callable[[Generator], _T], generator: Generator) -> _T:
    keys.append(peek(generator))
    return draw(generator)


def next_key(device: torch.device, generator: Generator | None) -> int:
    return on_host(device, generator, _key, [2])
