"""A GPU's power, clock and throttle reasons. A thread asks NVML for them, so that no step waits for the driver."""

import socket
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from statistics import fmean

import pynvml as nvml
import torch

from recbench.records import StepRow

_SECONDS_BETWEEN_SAMPLES = 0.1  # The GPU's sensors give no more.
_POWER = nvml.nvmlClocksEventReasonSwPowerCap
_THERMAL = nvml.nvmlClocksEventReasonSwThermalSlowdown | nvml.nvmlClocksEventReasonHwThermalSlowdown
_HARDWARE = nvml.nvmlClocksEventReasonHwSlowdown | nvml.nvmlClocksEventReasonHwPowerBrakeSlowdown
_SETTING = nvml.nvmlClocksEventReasonApplicationsClocksSetting | nvml.nvmlClocksEventReasonSyncBoost


class GpuState:
    """A probe. Each step gets the mean of the samples that were taken during it, or else the last step's."""

    def __init__(self, device: torch.device, run: str, resources: ExitStack) -> None:
        """Raises NVMLError if the device cannot be asked at all."""
        nvml.nvmlInit()
        resources.callback(nvml.nvmlShutdown)
        uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
        self._gpu = nvml.nvmlDeviceGetHandleByUUID(uuid)
        self._sensors: list[Callable[[], StepRow]] = [self._clock, self._reasons]
        with suppress(OSError):  # Of the ranks that share a GPU, the first counts its power.
            resources.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0recbench-{run}-{uuid}")
            self._sensors.append(self._power)
        self._samples = deque([self._sample()])
        self._mean: StepRow = {}
        self._done, thread = threading.Event(), threading.Thread(target=self._watch, name="recbench-nvml", daemon=True)
        thread.start()
        resources.callback(thread.join)
        resources.callback(self._done.set)

    def read(self, row: StepRow) -> None:
        if self._samples:
            samples = [self._samples.popleft() for _ in range(len(self._samples))]
            self._mean = samples[0] if len(samples) == 1 else _mean(samples)
        for column, value in self._mean.items():
            row.setdefault(column, value)

    def _watch(self) -> None:
        while not self._done.wait(_SECONDS_BETWEEN_SAMPLES):
            self._samples.append(self._sample())

    def _sample(self) -> StepRow:
        sample: StepRow = {}
        for sensor in self._sensors:
            with suppress(nvml.NVMLError):  # What this GPU or driver does not tell is absent.
                sample |= sensor()
        return sample

    def _clock(self) -> StepRow:
        return {"gpu_clock_mhz": nvml.nvmlDeviceGetClockInfo(self._gpu, nvml.NVML_CLOCK_SM)}

    def _power(self) -> StepRow:
        """Not nvmlDeviceGetPowerUsage, which is the mean of the last second, and so reads a short run too low."""
        (field,) = nvml.nvmlDeviceGetFieldValues(self._gpu, [nvml.NVML_FI_DEV_POWER_INSTANT])
        return {"gpu_power_w": field.value.uiVal / 1000} if field.nvmlReturn == nvml.NVML_SUCCESS else {}

    def _reasons(self) -> StepRow:
        bits = nvml.nvmlDeviceGetCurrentClocksEventReasons(self._gpu)
        capped = bool(bits & _POWER)
        lowered = capped and (
            nvml.nvmlDeviceGetEnforcedPowerLimit(self._gpu) < nvml.nvmlDeviceGetPowerManagementDefaultLimit(self._gpu)
        )
        return {
            "throttled/power": capped and not lowered,
            "throttled/setting": lowered or bool(bits & _SETTING),
            "throttled/thermal": bool(bits & _THERMAL),
            "throttled/hardware": bool(bits & _HARDWARE and not bits & _THERMAL),
        }


def _mean(samples: list[StepRow]) -> StepRow:
    return {column: fmean(each[column] for each in samples if column in each) for column in samples[-1]}
