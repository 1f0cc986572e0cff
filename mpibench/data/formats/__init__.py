"""One reader per way in which data lies on disk."""
