"""Data sets: how they lie on disk, how a node holds them, and the order in which ranks see them."""
