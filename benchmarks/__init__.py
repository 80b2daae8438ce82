"""Run a benchmark with `python -m benchmarks.NAME`. docs/benchmarks.md has the results."""
