"""What the measured window cost a rank's cores and GPU. Nothing is done within a step."""

import math
import os
import resource
import statistics
import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mpibench.hardware.cores import read_cores
from mpibench.hardware.gpus import Gpu
from mpibench.hardware.nvml import ask, nvml
from mpibench.rank.world import World

_SAMPLE_SECONDS = 0.25
# nvmlClocksEventReasons, without those that mean an idle GPU or a clock that the site has set.
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x60: "temperature", 0x80: "power brake"}


class CpuMeter:
    def __init__(self, own: Collection[int], siblings: Collection[int]) -> None:
        self._own, self._siblings = own, siblings
        self._totals: Counter[str] = Counter()

    def start(self) -> None:
        self._totals.subtract(self._read())

    def stop(self) -> None:
        self._totals.update(self._read())

    def columns(self) -> dict[str, Any]:
        return dict(self._totals)

    def _read(self) -> dict[str, Any]:
        usage, busy = resource.getrusage(resource.RUSAGE_SELF), busy_seconds(Path("/proc/stat").read_text())
        beside = [busy.get(cpu, math.nan) for cpu in self._siblings]
        return {
            "cpu_seconds": usage.ru_utime + usage.ru_stime,
            "involuntary_switches": float(usage.ru_nivcsw),
            "cpus_busy_seconds": sum(busy.get(cpu, math.nan) for cpu in self._own),
            "sibling_busy_seconds": statistics.fmean(beside) if beside else math.nan,
        }


def busy_seconds(stat: str) -> dict[int, float]:
    """Each CPU's user, nice, system and stolen time. Interrupts are left out: most are the job's own."""
    rows = [line.split() for line in stat.splitlines() if line.startswith("cpu") and line[3].isdigit()]
    tick = os.sysconf("SC_CLK_TCK")
    return {int(row[0][3:]): sum(int(row[field]) for field in (1, 2, 3, 8)) / tick for row in rows}


class GpuMeter:
    """Samples from a thread. NVML reads the driver's counters, and does not wait for the GPU's work."""

    def __init__(self, library: Any, handle: Any) -> None:
        self._library, self._handle = library, handle
        self._samples: list[tuple[Any, ...]] = []
        self._joules: list[float] = []  # of each stretch

    def start(self) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="mpibench-gpu-meter", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def columns(self) -> dict[str, Any]:
        utilisation, megahertz, milliwatts, reasons = (
            [sample[n] for sample in self._samples if sample[n] is not None] for n in range(4)
        )
        throttled = [reason for reason in reasons if reason & sum(_THROTTLES)]
        return {
            "gpu_utilisation": _mean(utilisation) / 100,
            "gpu_clock_hertz": _mean(megahertz) * 1e6,
            "gpu_power_watts": _mean(milliwatts) / 1000,
            "gpu_energy_joules": sum(self._joules) if self._joules else math.nan,
            "gpu_throttled": len(throttled) / len(reasons) if reasons else math.nan,
            "gpu_throttle_reasons": ", ".join(
                name for bits, name in _THROTTLES.items() if any(reason & bits for reason in throttled)
            ),
        }

    def _watch(self) -> None:
        began, first = time.perf_counter(), len(self._samples)
        before = ask(self._library.nvmlDeviceGetTotalEnergyConsumption, self._handle)
        while not self._stopped.wait(_SAMPLE_SECONDS):
            self._sample()
        if len(self._samples) == first:
            self._sample()
        after = ask(self._library.nvmlDeviceGetTotalEnergyConsumption, self._handle)
        if before is not None and after is not None:
            self._joules.append((after - before) / 1000)
        else:  # GPUs before Volta have no energy counter
            milliwatts = [sample[2] for sample in self._samples[first:] if sample[2] is not None]
            self._joules.append(_mean(milliwatts) / 1000 * (time.perf_counter() - began))

    def _sample(self) -> None:
        library, handle = self._library, self._handle
        rates = ask(library.nvmlDeviceGetUtilizationRates, handle)
        self._samples.append(
            (
                rates and rates.gpu,
                ask(library.nvmlDeviceGetClockInfo, handle, library.NVML_CLOCK_SM),
                ask(library.nvmlDeviceGetPowerUsage, handle),
                ask(library.nvmlDeviceGetCurrentClocksThrottleReasons, handle),
            )
        )


def _mean(values: list[float]) -> float:
    return statistics.fmean(values) if values else math.nan


class Meters:
    """Started and stopped around each stretch of measured steps. Making one is collective."""

    def __init__(self, world: World, gpu: Gpu | None) -> None:
        own = os.sched_getaffinity(0)
        of_job = set().union(*world.node.allgather(own))
        cores = read_cores(range(os.cpu_count() or 1))
        own_cores = {core for cpu, core in cores.items() if cpu in own}
        siblings = [cpu for cpu, core in cores.items() if core in own_cores and cpu not in of_job]
        self._meters: list[CpuMeter | GpuMeter] = [CpuMeter(own, siblings)]
        if gpu and nvml() and (handle := ask(nvml().nvmlDeviceGetHandleByUUID, gpu.uuid)):
            self._meters.append(GpuMeter(nvml(), handle))
        self._running = False

    def start(self) -> None:
        for meter in () if self._running else self._meters:
            meter.start()
        self._running = True

    def stop(self) -> None:
        for meter in self._meters if self._running else ():
            meter.stop()
        self._running = False

    def columns(self) -> Mapping[str, Any]:
        return {name: value for meter in self._meters for name, value in meter.columns().items()}
