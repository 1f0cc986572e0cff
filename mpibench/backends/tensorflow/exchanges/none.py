"""The compute-only control: each rank trains by itself, so the replicas drift apart."""

from mpibench.backends.tensorflow.exchanges import Exchange

EXCHANGE = Exchange
