"""A node of Finis Terrae II, which this machine is not: two K80 boards, one on each socket."""

import os
import subprocess
from pathlib import Path

K80 = """\
\t\x1b[4mGPU0\tGPU1\tGPU2\tGPU3\tmlx4_0\tCPU Affinity\x1b[0m
GPU0\t X \tPIX\tSOC\tSOC\tPHB\t0-11
GPU1\tPIX\t X \tSOC\tSOC\tPHB\t0-11
GPU2\tSOC\tSOC\t X \tPIX\tSOC\t12-23
GPU3\tSOC\tSOC\tPIX\t X \tSOC\t12-23
mlx4_0\tPHB\tPHB\tSOC\tSOC\t X \t

Legend:

  X   = Self
"""


def uuid_of(gpu):
    return f"GPU-00000000-0000-0000-0000-{gpu + 1:012d}"


def build_driver(folder):
    source, library = Path(__file__).with_name("k80_driver.cc"), folder / "libcuda.so.1"
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", library], check=True)
    (folder / "libnvidia-ml.so.1").symlink_to(library)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": path, "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
