"""Records of a run: writing one, comparing two, and checking a run against one."""
