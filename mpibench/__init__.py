"""An MPI-based multi-node scaling benchmark for deep learning."""

__version__ = "0.1.0"
