"""mpibench.train at each of LINK_RATES. {rate} in its arguments is filled in."""

import sys

from link_rates import each_rate

from mpibench.train import main

for rate in each_rate():
    if code := main([word.replace("{rate}", rate) for word in sys.argv[1:]]):
        sys.exit(code)
