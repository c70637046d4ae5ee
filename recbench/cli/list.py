"""`recbench list`."""

import sys
from argparse import Namespace

from recbench.errors import UsageError
from recbench.runner import experiment


def main(args: Namespace) -> int:
    files = experiment.available()
    width = max(map(len, files), default=0)
    for name, path in files.items():
        try:
            print(f"{name:{width}}  {experiment.load(path).description}")
        except UsageError as error:
            print(f"recbench: {error}", file=sys.stderr)  # One broken file should not hide the others.
    return 0
