"""Asks Slurm's commands a question."""

import os
import shutil
import subprocess
from pathlib import Path

_CONFIGURATIONS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")


def ask_slurm(program: str, *arguments: str) -> str | None:
    """Its output; None if there is no Slurm here, or if it fails or does not answer."""
    if not (path := shutil.which(program)) or _installed_but_not_set_up(path):
        return None
    # A user's own defaults would filter or reformat the answer.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            [path, *arguments], capture_output=True, text=True, errors="replace", env=environment, timeout=30
        )
    except subprocess.TimeoutExpired:
        return None
    return None if done.returncode else done.stdout


def _installed_but_not_set_up(program: str) -> bool:
    """A distribution's package on a workstation. A site's own build keeps its configuration anywhere."""
    configured = any(name in os.environ for name in ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JOB_ID"))
    return (
        program.startswith(("/usr/bin/", "/bin/"))
        and not configured
        and not any(map(Path.exists, map(Path, _CONFIGURATIONS)))
    )
