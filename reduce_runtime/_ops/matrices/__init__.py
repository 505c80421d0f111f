"""Factorisations of real matrices, and what is solved with them. None records a gradient."""
