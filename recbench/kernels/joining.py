"""`torch.cat` without its copy of a single part."""

import torch
from torch import Tensor


def joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
