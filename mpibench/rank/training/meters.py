"""What the measured window cost a rank's cores and GPU. Nothing is done within a step."""

import math
import os
import resource
import statistics
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpibench.hardware.accelerators.vendor import Gpu, Sample, Sensor
from mpibench.hardware.cores import read_cores
from mpibench.runtime.world import World

_SAMPLE_SECONDS = 0.25


class CpuMeter:
    def __init__(self, own: Collection[int], siblings: Collection[int], with_workers: bool = False) -> None:
        self._own, self._siblings, self._with_workers = own, siblings, with_workers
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
            "cpu_seconds": usage.ru_utime
            + usage.ru_stime
            + (_workers_seconds() if self._with_workers else 0),
            "involuntary_switches": float(usage.ru_nivcsw),
            "cpus_busy_seconds": sum(busy.get(cpu, math.nan) for cpu in self._own),
            "sibling_busy_seconds": statistics.fmean(beside) if beside else math.nan,
        }


def _workers_seconds() -> float:
    """The CPU time of a loader's worker processes, which would otherwise pass for strangers."""
    import psutil

    own = psutil.Process()
    seconds = sum(own.cpu_times()[2:4])  # of those that have ended
    for child in own.children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:4])
    return float(seconds)


def busy_seconds(stat: str) -> dict[int, float]:
    """Each CPU's user, nice, system and stolen time. Interrupts are left out: most are the job's own."""
    rows = [line.split() for line in stat.splitlines() if line.startswith("cpu") and line[3].isdigit()]
    tick = os.sysconf("SC_CLK_TCK")
    return {int(row[0][3:]): sum(int(row[field]) for field in (1, 2, 3, 8)) / tick for row in rows}


class GpuMeter:
    """Samples from a thread."""

    def __init__(self, sensor: Sensor) -> None:
        self._sensor = sensor
        self._samples: list[Sample] = []
        self._joules: list[float] = []  # of each stretch

    def start(self) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="mpibench-gpu-meter", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def columns(self) -> dict[str, Any]:
        reasons = [each.throttle_reasons for each in self._samples if each.throttle_reasons is not None]
        return {
            "gpu_utilisation": _mean(each.utilisation for each in self._samples),
            "gpu_clock_hertz": _mean(each.clock_hertz for each in self._samples),
            "gpu_power_watts": _mean(each.power_watts for each in self._samples),
            "gpu_energy_joules": sum(self._joules) if self._joules else math.nan,
            "gpu_throttled": _mean(map(bool, reasons)),
            "gpu_throttle_reasons": ", ".join(sorted(frozenset[str]().union(*reasons))),
        }

    def _watch(self) -> None:
        began, first, before = time.perf_counter(), len(self._samples), self._sensor.joules()
        while not self._stopped.wait(_SAMPLE_SECONDS):
            self._samples.append(self._sensor.sample())
        if len(self._samples) == first:
            self._samples.append(self._sensor.sample())
        after = self._sensor.joules()
        if before is not None and after is not None:
            self._joules.append(after - before)
        else:
            watts = _mean(each.power_watts for each in self._samples[first:])
            self._joules.append(watts * (time.perf_counter() - began))


def _mean(values: Iterable[float | None]) -> float:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else math.nan


def cpus_of_job(world: World) -> set[int]:
    """Collective. Those on this node."""
    return set[int]().union(*world.node.allgather(os.sched_getaffinity(0)))


class Meters:
    """Started and stopped around each stretch of measured steps."""

    def __init__(self, of_job: Collection[int], gpu: Gpu | None, with_workers: bool = False) -> None:
        own = os.sched_getaffinity(0)
        cores = read_cores(range(os.cpu_count() or 1))
        own_cores = {core for cpu, core in cores.items() if cpu in own}
        siblings = [cpu for cpu, core in cores.items() if core in own_cores and cpu not in of_job]
        self._meters: list[CpuMeter | GpuMeter] = [CpuMeter(own, siblings, with_workers)]
        if gpu and (sensor := gpu.vendor.sensor(gpu)):
            self._meters.append(GpuMeter(sensor))
        self._running = False

    def start(self) -> None:
        for meter in () if self._running else self._meters:
            meter.start()
        self._running = True

    def stop(self) -> None:
        if self._running:
            for meter in self._meters:
                meter.stop()
        self._running = False

    def columns(self) -> Mapping[str, Any]:
        return {name: value for meter in self._meters for name, value in meter.columns().items()}
