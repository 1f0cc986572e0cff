"""Predicts the sizes that were not measured, and works out what to request. docs/advice.md derives it."""
