"""Every operation that a case can call, by name."""

from reduce_conformance.cases.operations import (
    contractions,
    layers,
    primitives,
    programs,
    reductions,
    sequences,
)

OPERATIONS = {
    variant.name: variant
    for module in (reductions, primitives, layers, sequences, contractions, programs)
    for operation in module.operations()
    for variant in operation.variants()
}
#: Those of several launches. The reference overrides none of a backend's optional methods, so
#: their cases also hold each override to its default.
COMPOSED = [operation for operation in OPERATIONS.values() if operation.samples]
