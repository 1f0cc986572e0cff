"""Lets one launch measure at several link rates, as starting sixteen ranks on two cores takes long."""

import os
import subprocess
from collections.abc import Iterator


def each_rate() -> Iterator[str]:
    """Limits what this rank's node of the test cluster sends. Without LINK_RATES, it changes nothing."""
    for rate in os.environ.get("LINK_RATES", "").split(","):
        if rate:
            limit = f"tc qdisc replace dev eth0 root tbf rate {rate} burst 128kb latency 50ms"
            subprocess.run(limit.split(), check=True, env={"PATH": "/usr/sbin:/sbin"})
        yield rate
