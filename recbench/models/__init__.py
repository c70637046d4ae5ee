"""Single-device modules that take a batch and its looked-up embeddings."""

from recbench.models.base import Model, Output, Work

__all__ = ["Model", "Output", "Work"]
