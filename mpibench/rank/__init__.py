"""What one rank does, from joining the world to handing its timings to rank 0."""
