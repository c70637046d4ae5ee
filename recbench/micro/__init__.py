"""Benchmarks of single parts. Each runs as `python -m recbench.micro.NAME`."""
