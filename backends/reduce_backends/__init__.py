"""Host side of the built-in backends: probe, tile, cache and launch."""
