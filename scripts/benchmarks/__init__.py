"""Benchmarks: `scripts/benchmark NAME` runs one."""
