"""Compiles the shared libraries that tests load or preload."""

import subprocess
from pathlib import Path


def build_library(library, *sources):
    """A source without a folder is one of those beside this file."""
    paths = [Path(__file__).parent / source for source in sources]
    subprocess.run(["c++", "-shared", "-fPIC", *paths, "-o", library], check=True)
    return library
