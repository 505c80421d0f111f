"""The one cache of prepared work. When it is full, it drops what was used longest ago."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

MOST_ENTRIES = 8192

Function = TypeVar("Function", bound=Callable[..., Any])


@functools.lru_cache(maxsize=MOST_ENTRIES)
def entry(*key: Hashable) -> list[Any]:
    """The list that is kept under a key. It is empty at first, and the caller fills it.

    `lru_cache` finds an entry and marks it as used in one step, quickly and from any thread.
    """
    return []


#: The entry that each public reduction used last, which it tries before it makes a key.
latest: dict[Hashable, Any] = {}


def clear() -> None:
    entry.cache_clear()
    latest.clear()


def memoized(function: Function) -> Function:
    """Keep the results of a function of hashable, positional arguments."""

    @functools.wraps(function, updated=())
    def remembering(*arguments: Hashable) -> Any:
        if not (kept := entry(function, *arguments)):
            kept.append(function(*arguments))
        return kept[0]

    return cast(Function, remembering)
