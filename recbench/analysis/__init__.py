"""Verdicts, causes and reports, from stored runs. It does not import torch."""
