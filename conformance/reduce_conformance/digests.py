"""The reference's digests, which ship with the package and hold results still between releases.

    python -m reduce_conformance.digests [--allow-changes]

records those of new cases. Without the flag it refuses to change or drop one that is recorded.
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from reduce_conformance import bits
from reduce_conformance.cases import corpus
from reduce_conformance.cases.case import Case, for_each
from reduce_conformance.cases.operations import OPERATIONS

PATH = Path(__file__).with_name("digests.txt")
_HEADER = "# Format 1: operation/dtype, then per case 6 hex digits of SHA-256(id), 8 of its digest."
_KEY, _DIGEST = 6, 8

_Key = tuple[str, str]


def _key(case: Case) -> _Key:
    return "/".join(case.id.split("/")[:2]), hashlib.sha256(case.id.encode()).hexdigest()[:_KEY]


@functools.cache
def read(path: Path) -> dict[_Key, str]:
    lines = [line.split() for line in path.read_text(encoding="ascii").splitlines()[1:]]
    return {(group, entry[:_KEY]): entry[_KEY:] for group, *entries in lines for entry in entries}


def moved(case: Case, digest: str) -> bool:
    """Whether this is not the digest on record. Cases at a backend's limits have no record."""
    return not digest.startswith(read(PATH).get(_key(case), ""))


def _digest(case: Case) -> str:
    return bits.digest(OPERATIONS[case.operation].expected(case.inputs(), case.dims))[:_DIGEST]


def changes(cases: Sequence[Case], path: Path) -> tuple[dict[_Key, str], list[str], list[str]]:
    """Today's digests, the ids that have none on record, and what has moved or gone."""
    recorded, today, new, broken = read(path), dict[_Key, str](), [], []
    for case, digest in for_each(cases, _digest).items():
        key = _key(case)
        if key in today:
            raise ValueError(f"the hash of {case.id} is another case's too; change its shape")
        today[key] = digest
        if key not in recorded:
            new.append(case.id)
        elif recorded[key] != today[key]:
            broken.append(f"moved: {case.id}")
    broken += [f"gone: a case of {group} ({id})" for group, id in sorted(recorded.keys() - today)]
    return today, new, broken


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Record the reference's digests of new cases.")
    parser.add_argument(
        "--allow-changes", action="store_true", help="also change or drop recorded digests"
    )
    arguments = parser.parse_args(argv)
    today, new, broken = changes(corpus.cases(large=True), PATH)
    if broken and not arguments.allow_changes:
        print(*broken, sep="\n", file=sys.stderr)
        print("Nothing was written: users' results would change.", file=sys.stderr)
        return 1
    groups = defaultdict(list)
    for (group, id), digest in sorted(today.items()):
        groups[group].append(id + digest)
    lines = [_HEADER, *(" ".join([group, *entries]) for group, entries in groups.items())]
    PATH.write_text("\n".join(lines) + "\n", encoding="ascii")
    read.cache_clear()
    print(f"{len(today)} digests: {len(new)} added, {len(broken)} changed or dropped")
    return 0


if __name__ == "__main__":
    sys.exit(main())
