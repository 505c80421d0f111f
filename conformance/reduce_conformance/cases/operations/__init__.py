"""Every operation that a case can call, by name."""

from reduce_conformance.cases.operations import (
    algebra,
    capabilities,
    contractions,
    everyday,
    exact,
    layers,
    primitives,
    programs,
    random,
    reductions,
    sequences,
    signals,
    slices,
    vision,
)

_MODULES = (
    reductions,
    primitives,
    layers,
    sequences,
    contractions,
    programs,
    capabilities,
    exact,
    slices,
    random,
    algebra,
    signals,
    vision,
    everyday,
)
OPERATIONS = {
    variant.name: variant
    for module in _MODULES
    for operation in module.operations()
    for variant in operation.variants()
}
#: Those of several launches. The reference overrides none of a backend's optional methods, so
#: their cases also hold each override to its default.
COMPOSED = [operation for operation in OPERATIONS.values() if operation.samples]
#: Those of more than 2^32 elements, for which the reference takes a shortcut.
LONG = (*reductions.LONG, *random.LONG)
