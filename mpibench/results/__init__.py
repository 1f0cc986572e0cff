"""The result file: the only thing that running and analysing share."""
