"""Making the calls of a case, in processes that may crash, and judging what they give."""
