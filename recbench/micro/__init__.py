"""Benchmarks of single parts.

An experiment names a subclass of `base.Benchmark`, and a file with a `main` runs with `python -m`. Both use `timer`.
"""
