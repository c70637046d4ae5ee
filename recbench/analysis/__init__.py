"""Statistics over finished runs. It does not import torch."""
