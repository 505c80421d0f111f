"""The CUDA kernel, in Triton.

Only `lowering` imports torch, so the interpreter's process starts quickly, and only `kernel` and
`interpreter` import Triton.
"""
