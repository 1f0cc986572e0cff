"""A script that times itself, with or without the recorder. It prints the seconds of a step as JSON."""

import json
import sys

import torch

from benchmarks.peers.gpu_loops import time_loop

if __name__ == "__main__":
    sizes, batch_sizes, device, steps = json.loads(sys.argv[1])
    seconds = [
        time_loop("gpt", sizes, each, torch.device(device), True, 15, steps)[0] for each in batch_sizes
    ]
    print("seconds", json.dumps(seconds))
