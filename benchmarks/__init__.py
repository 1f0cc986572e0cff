"""The measurements behind docs/performance.md and docs/advice.md."""
