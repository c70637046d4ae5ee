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
    """Dense, in bf16 and fp16 with float32 sums. GeForce cards have half the rate that they have with fp16 sums."""
    memory_gb_per_s: float
    bus_gb_per_s: float
    """One way."""
    cache_mib: float


# NVIDIA's, by the whole name that the driver gives, less the brand. A laptop's part, or a share of a GPU, has a name
# that starts alike, and must stay unknown.
_DATA_SHEETS = {
    # Ampere
    r"A[18]00(-SXM4-40GB|-PCIE-40GB| 40GB Active)": DataSheet(312, 1555, 32, 40),
    r"A[18]00 80GB PCIe": DataSheet(312, 1935, 32, 40),
    r"A[18]00(-SXM4?-80GB|-PG5\d\d-\d+)?": DataSheet(312, 2039, 32, 40),
    r"A30": DataSheet(165, 933, 32, 24),
    r"A40": DataSheet(149.7, 696, 32, 6),
    r"A10(-24Q)?": DataSheet(125, 600, 32, 6),
    r"A10G": DataSheet(70, 600, 32, 6),
    r"RTX A6000": DataSheet(154.8, 768, 32, 6),
    r"RTX A5000": DataSheet(111.1, 768, 32, 6),
    r"RTX A4000": DataSheet(76.7, 448, 32, 4),
    r"RTX 3090 Ti": DataSheet(80, 1008, 32, 6),
    r"RTX 3090": DataSheet(71.2, 936, 32, 6),
    r"RTX 3080 Ti": DataSheet(68.2, 912, 32, 6),
    r"RTX 3070": DataSheet(40.6, 448, 32, 4),
    # Ada
    r"L40S": DataSheet(362, 864, 32, 96),
    r"L40": DataSheet(181, 864, 32, 96),
    r"L20": DataSheet(119.5, 864, 32, 96),
    r"L4": DataSheet(121, 300, 32, 48),
    r"RTX 6000 Ada Generation": DataSheet(364.2, 960, 32, 96),
    r"RTX 4090": DataSheet(165.2, 1008, 32, 72),
    r"RTX 4090 D": DataSheet(147.1, 1008, 32, 72),
    r"RTX 4080 SUPER": DataSheet(104.4, 736, 32, 64),
    r"RTX 4080": DataSheet(97.5, 717, 32, 64),
    r"RTX 4070 Ti SUPER": DataSheet(88.2, 672, 32, 48),
    r"RTX 4070 Ti": DataSheet(80.2, 504, 32, 48),
    r"RTX 4070 SUPER": DataSheet(71, 504, 32, 48),
    r"RTX 4070": DataSheet(58.3, 504, 32, 36),
    # Hopper
    r"H[18]00( 80GB HBM3|[ -]SXM5?([ -]80GB)?)?": DataSheet(989, 3350, 64, 50),
    r"H[18]00 PCIe": DataSheet(756, 2000, 64, 50),
    r"H100 NVL": DataSheet(835, 3900, 64, 50),
    r"H200": DataSheet(989, 4800, 64, 60),
    r"H200 NVL": DataSheet(835, 4800, 64, 60),
    r"GH200 (96|120|480)GB": DataSheet(989, 4000, 450, 60),
    r"GH200 144GB? HBM3e": DataSheet(989, 4900, 450, 60),
    r"H20": DataSheet(148, 4000, 64, 60),
    # Blackwell
    r"B200": DataSheet(2250, 8000, 64, 126),
    r"GB200": DataSheet(2500, 8000, 450, 126),
    r"RTX PRO 6000 Blackwell Workstation Edition": DataSheet(503.8, 1792, 64, 128),
    r"RTX PRO 6000 Blackwell Max-Q Workstation Edition": DataSheet(438.9, 1792, 64, 128),
    r"RTX 5090": DataSheet(209.5, 1792, 64, 96),
    r"RTX 5080": DataSheet(112.6, 960, 64, 64),
    r"RTX 5070 Ti": DataSheet(87.9, 896, 64, 48),
    r"RTX 5070": DataSheet(61.7, 672, 64, 48),
}


def data_sheet(gpu_name: str) -> DataSheet | None:
    name = gpu_name.removeprefix("NVIDIA ").removeprefix("GeForce ")
    return next((sheet for model, sheet in _DATA_SHEETS.items() if re.fullmatch(model, name)), None)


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
