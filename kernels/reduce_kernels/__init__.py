"""Device code, and the lowering of the scalar algebra to each device language."""
