"""The most that a device can do: as it was measured for a traced run, and as its data sheet has it."""

import re
from dataclasses import dataclass
from typing import NamedTuple

CEILINGS_ARTIFACT = "ceilings"
MEMORY, BUS = "memory", "bus"
"""The rates of bytes. A rate of FLOPs goes by its dtype."""
ON_RANDOM = " on random inputs"
"""After a dtype. That rate is no ceiling, as a step's products may be on many zeros, which draw less power."""


class DataSheet(NamedTuple):
    tflops: float
    """Dense, in bf16 and fp16."""
    memory_gb_per_s: float
    bus_gb_per_s: float
    """One way."""
    cache_mib: float


# NVIDIA's. The first match counts.
_DATA_SHEETS = {
    r"H100 PCIe": DataSheet(756, 2000, 64, 50),
    r"H100 NVL": DataSheet(835, 3900, 64, 50),
    r"H200 NVL": DataSheet(835, 4800, 64, 50),
    r"H100": DataSheet(989, 3350, 64, 50),
    r"H200": DataSheet(989, 4800, 64, 50),
    r"A100.*40GB": DataSheet(312, 1555, 32, 40),
    r"A100 80GB PCIe": DataSheet(312, 1935, 32, 40),
    r"A100": DataSheet(312, 2039, 32, 40),
    r"L40S": DataSheet(362, 864, 32, 96),
    r"L4": DataSheet(121, 300, 32, 48),
    r"A10": DataSheet(125, 600, 32, 6),
}


def data_sheet(gpu_name: str) -> DataSheet | None:
    if "MIG" in gpu_name:
        return None
    return next((sheet for model, sheet in _DATA_SHEETS.items() if re.search(rf"\b{model}\b", gpu_name)), None)


@dataclass(frozen=True)
class Ceilings:
    rates: dict[str, float]
    """Bytes or FLOPs a second."""
    measured: frozenset[str]
    """The other rates are the data sheet's."""
    cache_bytes: float

    @classmethod
    def of(cls, artifact: dict, gpu_name: str) -> "Ceilings":
        rates, cache_bytes = {}, 0.0
        if sheet := data_sheet(gpu_name):
            rates = dict.fromkeys(("bfloat16", "float16"), sheet.tflops * 1e12)
            rates |= {MEMORY: sheet.memory_gb_per_s * 1e9, BUS: sheet.bus_gb_per_s * 1e9}
            cache_bytes = sheet.cache_mib * 2**20
        measured = artifact.get("rates", {})
        return cls(rates | measured, frozenset(measured), artifact.get("cache_bytes", cache_bytes))
