"""Factorisations and functions of real matrices, for the override. They have no derivatives."""
