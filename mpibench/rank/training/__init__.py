"""The training loop, and what steers and times it."""
