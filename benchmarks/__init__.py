"""Speed and memory, as ratios to a peer in the same run. Run one as `python -m benchmarks.NAME`."""
