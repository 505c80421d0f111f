"""What `reduce-runtime gpu-check` runs: the checks that only a real GPU can answer."""
