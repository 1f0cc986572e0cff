"""Programs that time parts of mpibench from inside, on two ranks."""
