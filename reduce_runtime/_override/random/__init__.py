"""Where a draw's key comes from: torch's generators, or the seeds of `rr.seed_rows`."""
