"""Where the program that is printed for a failure imports `Trial` from."""

from reduce_conformance.run.guarded_call import Trial as Trial
