"""What a node has, and how its ranks share it. Needs no MPI and no framework."""
