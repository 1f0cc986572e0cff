"""From the ranks' measurements to a checked result, and to a checkpoint."""
