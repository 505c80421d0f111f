"""Reductions of prefixes and of groups, and the scatters that are built on them."""
