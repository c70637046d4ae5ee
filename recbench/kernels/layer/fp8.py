"""FP8 for the layer's products."""

from torch import nn


class Scales(nn.Module):
    """One layer's."""

    def __init__(self, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
