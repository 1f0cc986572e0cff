"""Reads this node's wiring: the GPUs from NVML, and everything else from sysfs."""

import os
import re
import socket
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from mpibench.hardware.cores import Core, format_cpu_list, parse_cpu_list, read_cores
from mpibench.hardware.nvml import ask, nvml, pci_address
from mpibench.topology.links import SELF
from mpibench.topology.listing import read_topology
from mpibench.topology.node import Device, NumaNode, Topology

_ANCESTORS = {0: "PIX", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}  # nvmlGpuTopologyLevel_t
_SWITCH = "switch"
_PCI = re.compile(r"(pci)?[0-9a-f]{4,}:[0-9a-f]{2}(:[0-9a-f]{2}\.\d)?")


@dataclass(frozen=True)
class _Found:
    device: Device
    route: tuple[str, ...]  # the host bridge, each bridge below it, and the device
    handle: Any = None
    nvlinks: Counter[str] = field(default_factory=Counter)  # how many lead to each address


def read_live(with_gpus: bool = True, sysfs: Path = Path("/sys")) -> Topology:
    """Starting NVML can take seconds, which a run on CPUs need not wait for."""
    found = [*(_gpus(sysfs) if with_gpus and nvml() else ()), *_cards(sysfs)]
    links = tuple(tuple(SELF if a is b else _link(a, b) for b in found) for a in found)
    online = sysfs / "devices/system/cpu/online"
    cpus = parse_cpu_list(online.read_text()) if online.exists() else os.sched_getaffinity(0)
    devices = tuple(each.device for each in found)
    return Topology(socket.gethostname(), devices, links, _numa_nodes(read_cores(cpus, sysfs)))


def live_or_saved(with_gpus: bool, saved: str | None) -> Topology:
    """A saved listing only stands in for an NVML that cannot be asked."""
    live = read_live(with_gpus)
    if live.gpus or not saved:
        return live
    return msgspec.structs.replace(read_topology(Path(saved).expanduser()), numa_nodes=live.numa_nodes)


def _numa_nodes(cores: Mapping[int, Core]) -> tuple[NumaNode, ...]:
    members = defaultdict(list)
    for cpu, core in cores.items():
        members[core.socket, core.numa_node].append(cpu)
    return tuple(
        NumaNode(*place, len({cores[cpu] for cpu in cpus}), format_cpu_list(cpus))
        for place, cpus in sorted(members.items())
    )


def _gpus(sysfs: Path) -> list[_Found]:
    library, handles = nvml(), {}
    for index in range(library.nvmlDeviceGetCount()):
        handle = ask(library.nvmlDeviceGetHandleByIndex, index)  # one that the job may not use is refused
        if handle and (bus := ask(library.nvmlDeviceGetPciInfo, handle)):
            handles[pci_address(bus.busId)] = handle
    found = []
    for index, (address, handle) in enumerate(sorted(handles.items())):
        folder = sysfs / "bus/pci/devices" / address
        cpus, numa_node = _locality(folder)
        model, uuid = (ask(query, handle) for query in (library.nvmlDeviceGetName, library.nvmlDeviceGetUUID))
        device = Device(f"GPU{index}", "gpu", cpus or _affinity(handle), numa_node, model, address, uuid)
        found.append(_Found(device, _route(folder), handle, _nvlinks(handle)))
    return found


def _affinity(handle: Any) -> str | None:
    """Within the job's own CPUs, so it serves only where sysfs is hidden."""
    words = ask(nvml().nvmlDeviceGetCpuAffinity, handle, 64) or ()
    cpus = [64 * n + bit for n, word in enumerate(words) for bit in range(64) if word >> bit & 1]
    return format_cpu_list(cpus) or None


def _nvlinks(handle: Any) -> Counter[str]:
    library, ends = nvml(), Counter[str]()
    for link in range(library.NVML_NVLINK_MAX_LINKS):
        if not ask(library.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = ask(library.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        remote = ask(library.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)
        if kind == library.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            ends[_SWITCH] += 1
        elif remote:
            ends[pci_address(remote.busId)] += 1
    return ends


def _cards(sysfs: Path) -> list[_Found]:
    """An RDMA card goes by that name, and not again by its network interface's."""
    cards: dict[str, _Found] = {}
    for entry in [*sorted(sysfs.glob("class/infiniband/*")), *sorted(sysfs.glob("class/net/*"))]:
        if route := _route(entry / "device"):
            cpus, numa_node = _locality(sysfs / "bus/pci/devices" / route[-1])
            device = Device(entry.name, "nic", cpus, numa_node, pci_address=route[-1])
            cards.setdefault(route[-1], _Found(device, route))
    return list(cards.values())


def _route(folder: Path) -> tuple[str, ...]:
    return tuple(filter(_PCI.fullmatch, folder.resolve().parts)) if folder.exists() else ()


def _locality(folder: Path) -> tuple[str | None, str | None]:
    cpus, numa_node = (
        (folder / name).read_text().strip() if (folder / name).exists() else ""
        for name in ("local_cpulist", "numa_node")
    )
    return cpus or None, numa_node if numa_node.isdecimal() else None  # -1 where the firmware does not say


def _link(a: _Found, b: _Found) -> str:
    if a.handle and b.handle:
        if lanes := a.nvlinks[b.device.pci_address or ""] or min(a.nvlinks[_SWITCH], b.nvlinks[_SWITCH]):
            return f"NV{lanes}"
        if (level := ask(nvml().nvmlDeviceGetTopologyCommonAncestor, a.handle, b.handle)) in _ANCESTORS:
            return _ANCESTORS[level]
    shared = len(set(a.route) & set(b.route))
    if shared > 1:  # below one root port; a switch shows as two bridges, its upstream and a downstream port
        return "PIX" if max(len(a.route), len(b.route)) - shared <= 2 else "PXB"
    if shared:
        return "PHB"
    return "NODE" if a.device.cpu_affinity == b.device.cpu_affinity else "SYS"
