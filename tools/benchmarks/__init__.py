"""Benchmarks, one module per area. Each has ``run_benchmarks(data_directory, quick)``."""
