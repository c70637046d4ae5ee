"""Experiment files, and running their variants in fresh processes."""
