"""Starts one of our modules in a process of its own, wherever this package was imported from."""

import sys
from pathlib import Path


def module_command(module: str, *arguments: object, site_packages: bool) -> list[str]:
    program = f"import sys; sys.path.append(sys.argv.pop(1)); import {module} as m; m.main(*sys.argv[1:])"
    options = ["-P"] if site_packages else ["-P", "-S"]
    return [sys.executable, *options, "-c", program, str(Path(__file__).parents[2]), *map(str, arguments)]
