"""Where the program that is printed for a failure imports `Case` from."""

from reduce_conformance.cases.case import Case as Case
