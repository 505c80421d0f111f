"""The reference backend, and the harness that holds every other backend to it."""
