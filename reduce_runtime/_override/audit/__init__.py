"""Telling whether a run kept the promise: what is exact, what is counted, and the verdict."""
