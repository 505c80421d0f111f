"""Every operation that a case can call, by name."""

from reduce_conformance.cases.operations import (
    capabilities,
    contractions,
    exact,
    layers,
    primitives,
    programs,
    reductions,
    sequences,
    slices,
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
