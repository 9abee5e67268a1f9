"""Side-by-side benchmarks. Run them from the repository's root: `python -m benchmarks`."""
