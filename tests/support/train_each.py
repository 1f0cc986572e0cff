import json
import sys

from mpibench.train import main

for arguments in json.loads(sys.argv[1]):
    if code := main(arguments):
        sys.exit(code)
