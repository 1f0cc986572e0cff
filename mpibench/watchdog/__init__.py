"""Ends a job that fails or hangs, with one message.

Each rank has a sentinel: a small process of its own, which still works when the rank is stopped, dead or
stuck inside a library. Sentinels talk to rank 0's over TCP, as MPI may be what hangs, and only when something
is wrong. They import only the standard library. Start at `watch.py` for the rank's side, then `sentinel.py`.
"""
