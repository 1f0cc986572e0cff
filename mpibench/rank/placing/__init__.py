"""Where a rank runs: its cores, its GPU, and its links to the others."""
