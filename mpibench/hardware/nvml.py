"""NVIDIA's management library, which knows what the CUDA driver does not: wiring, clocks and power."""

from collections.abc import Callable
from functools import cache
from typing import Any


@cache
def nvml() -> Any:
    """The started library, or None on a node without NVIDIA's driver."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """None if this GPU or driver does not answer it, as is common."""
    try:
        return query(*arguments)
    except nvml().NVMLError:
        return None


def pci_address(text: str) -> str:
    """As sysfs writes it. NVML pads the domain to eight digits, and CUDA writes capitals."""
    domain, _, rest = text.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"


def driver_version() -> str | None:
    return nvml() and ask(nvml().nvmlSystemGetDriverVersion)
