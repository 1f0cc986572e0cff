import os
import time

import pytest

from mpibench.rank.training.meters import CpuMeter, busy_seconds


def test_busy_time_is_user_system_and_stolen_but_not_idle_or_interrupts():
    stat = "cpu  9 9 9 9 9 9 9 9\ncpu0 100 20 30 5000 7 11 13 50 0 0\ncpu12 0 0 0 9 0 0 0 0 0 0\nctxt 5\n"
    assert busy_seconds(stat) == {0: 200 / os.sysconf("SC_CLK_TCK"), 12: 0}


def test_only_the_stretches_between_start_and_stop_count():
    def spin():
        until = time.process_time() + 0.1
        while time.process_time() < until:
            pass

    meter = CpuMeter([], siblings=os.sched_getaffinity(0))
    for _ in range(2):
        meter.start()
        spin()
        meter.stop()
        spin()
    assert meter.columns()["cpu_seconds"] == pytest.approx(0.2, abs=0.05)
    assert meter.columns()["sibling_busy_seconds"] * len(os.sched_getaffinity(0)) > 0.1
