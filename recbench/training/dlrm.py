"""DLRM as a LightningModule."""

from typing import Any

import torch

from recbench.data import ClickSchema
from recbench.models.dlrm import DLRMConfig, DLRMModel
from recbench.training.module import RecModule


class DLRM(RecModule):
    schema_type = ClickSchema

    def __init__(self, network: DLRMConfig = DLRMConfig(), **kwargs: Any) -> None:
        """Predicts clicks from dense features and bags of ids.

        Args:
            network: The dense part of the model.
        """
        super().__init__(**kwargs)
        self.network = network

    def build_model(self, schema: ClickSchema, dims: dict[str, int], device: torch.device) -> DLRMModel:
        return DLRMModel(self.network, schema.dense, dims)
