import pytest

from recbench.monitor.environment import peak_tflops

# By the FLOPs that a multiprocessor does in a cycle, with float32 sums: the multiprocessors, and their rated MHz.
CHIPS = {
    512: {
        "A10G": (80, 1710),
        "L40": (142, 2490),
        "L20": (92, 2520),
        "GeForce RTX 3070": (46, 1725),
        "GeForce RTX 3080 Ti": (80, 1665),
        "GeForce RTX 3090": (82, 1695),
        "GeForce RTX 3090 Ti": (84, 1860),
        "GeForce RTX 4070": (46, 2475),
        "GeForce RTX 4070 SUPER": (56, 2475),
        "GeForce RTX 4070 Ti": (60, 2610),
        "GeForce RTX 4070 Ti SUPER": (66, 2610),
        "GeForce RTX 4080": (76, 2505),
        "GeForce RTX 4080 SUPER": (80, 2550),
        "GeForce RTX 4090": (128, 2520),
        "GeForce RTX 4090 D": (114, 2520),
        "GeForce RTX 5070": (48, 2512),
        "GeForce RTX 5070 Ti": (70, 2452),
        "GeForce RTX 5080": (84, 2617),
        "GeForce RTX 5090": (170, 2407),
    },
    1024: {
        "A10": (72, 1695),
        "A40": (84, 1740),
        "L4": (58, 2040),
        "L40S": (142, 2520),
        "H20": (78, 1830),
        "RTX A4000": (48, 1560),
        "RTX A5000": (64, 1695),
        "RTX A6000": (84, 1800),
        "RTX 6000 Ada Generation": (142, 2505),
        "RTX PRO 6000 Blackwell Workstation Edition": (188, 2617),
        "RTX PRO 6000 Blackwell Max-Q Workstation Edition": (188, 2280),
    },
    2048: {
        "A30": (56, 1440),
        **dict.fromkeys(["A100-SXM4-40GB", "A100-PCIE-40GB", "A100 80GB PCIe", "A100-SXM4-80GB"], (108, 1410)),
        "A800-SXM4-80GB": (108, 1410),
    },
    4096: {
        **dict.fromkeys(["H100 PCIe", "H800 PCIe"], (114, 1620)),
        **dict.fromkeys(["H100 80GB HBM3", "H800", "H200", "GH200 480GB", "GH200 144G HBM3e"], (132, 1830)),
    },
}


def test_peaks_follow_from_the_chips():
    for flops, chips in CHIPS.items():
        for name, (multiprocessors, mhz) in chips.items():
            derived = flops * multiprocessors * mhz / 1e6
            assert peak_tflops(f"NVIDIA {name}") == pytest.approx(derived, rel=0.015), name


def test_names_that_contain_another_have_their_own_peak():
    names = ["H100 NVL", "H200 NVL", "B200", "GB200"]
    assert [peak_tflops(f"NVIDIA {name}") for name in names] == [835, 835, 2250, 2500]


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA RTX A5000 Laptop GPU",
        "NVIDIA GeForce RTX 3070 Ti",
        "NVIDIA GeForce RTX 3080",  # Two chips have this name.
        "NVIDIA RTX A1000",
        "NVIDIA RTX A400",
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
        "NVIDIA H100 80GB HBM3 MIG 3g.40gb",
        "NVIDIA A10-4Q",
        "GRID A100D-20C",
        "Quadro RTX 6000",
        "",
    ],
)
def test_other_gpus_and_shares_of_one_have_no_peak(name):
    assert peak_tflops(name) is None
