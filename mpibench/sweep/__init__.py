"""From an experiment file to points, launches and their scripts. Needs no MPI and no framework."""
