"""Benchmarks of single parts. An experiment names a class here, and a file with a `main` runs with `python -m`."""
