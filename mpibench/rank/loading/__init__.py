"""Brings a data set onto a node."""
