"""Benchmarks: each races an alternative in one run. `make bench` runs them all."""
