"""Single-device modules that take a batch and its looked-up embeddings."""

from recbench.models.base import Model, Output, Padded, SampleWork, Work

__all__ = ["Model", "Output", "Padded", "SampleWork", "Work"]
