"""Single-device modules that take a batch and its looked-up embeddings."""

from recbench.models.base import Model, Output, SampleWork, Work

__all__ = ["Model", "Output", "SampleWork", "Work"]
