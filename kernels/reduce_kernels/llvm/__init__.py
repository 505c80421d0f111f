"""CPU kernels, as LLVM IR.

Each subpackage is a *walk*: one way through a launch's memory, which reads its sizes and strides
from a table. The modules here are what the walks share; `frame` is the one to read first.
"""
