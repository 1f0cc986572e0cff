"""mpibench.train at each of LINK_RATES. Each argument is one run's options, in which {rate} is filled in."""

import os
import sys

from link_rates import each_rate

from mpibench.train import main

before = set(os.environ)
for rate in each_rate():
    for options in sys.argv[1:]:
        if code := main(options.replace("{rate}", rate).split()):
            sys.exit(code)
        for name in os.environ.keys() - before:  # the next run would record them as the user's
            del os.environ[name]
