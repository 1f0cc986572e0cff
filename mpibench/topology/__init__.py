"""How a node's processors, GPUs and network cards are wired. Needs no MPI and no framework."""
