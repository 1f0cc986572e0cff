"""The node's PCI devices, as sysfs shows them even where their driver is missing."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_BRIDGE_OR_DEVICE = re.compile(r"(pci)?[0-9a-f]{4,}:[0-9a-f]{2}(:[0-9a-f]{2}\.\d)?")


class PciDevice(NamedTuple):
    address: str
    vendor_id: int
    device_id: int
    class_code: int  # with its subclass: 0x0302 is a 3D controller
    driver: str | None


def display_and_compute_devices(sysfs: Path) -> list[PciDevice]:
    """Those of the classes that GPUs have: display controllers, and processing accelerators."""
    devices = []
    for folder in sorted(sysfs.glob("bus/pci/devices/*")):
        if (folder / "class").exists() and (code := _number(folder / "class") >> 8) >> 8 in (0x03, 0x12):
            driver = (folder / "driver").resolve().name if (folder / "driver").exists() else None
            ids = _number(folder / "vendor"), _number(folder / "device")
            devices.append(PciDevice(folder.name, *ids, code, driver))
    return devices


def pci_address(text: str) -> str:
    """Formats it as sysfs does. NVML pads the domain to eight digits, and CUDA writes capitals."""
    domain, _, rest = text.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"


def pci_route(folder: Path) -> tuple[str, ...]:
    """Returns a device's host bridge, each bridge below it, and the device. It is empty off the PCI bus."""
    if not folder.exists():
        return ()
    return tuple(filter(_BRIDGE_OR_DEVICE.fullmatch, folder.resolve().parts))


def pci_path(first: Sequence[str], second: Sequence[str]) -> str | None:
    """Returns nvidia-smi's name for the path between two routes, or None if their host bridges differ."""
    shared = len(set(first) & set(second))
    if shared > 1:  # below one root port; a switch shows as two bridges, its upstream and a downstream port
        return "PIX" if max(len(first), len(second)) - shared <= 2 else "PXB"
    return "PHB" if shared else None


def _number(path: Path) -> int:
    return int(path.read_text(), 16)
