"""The command line and the saving of pictures, which all the examples use.

`python examples/NAME.py [--small]` runs that example's `main(small)`, which saves a picture as build/NAME.png.
"""

import argparse
import sys
from pathlib import Path


def options(parser=None):
    """Parse the command line into keyword arguments for `main`. Pass a `parser` to add further options."""
    parser = parser or argparse.ArgumentParser()
    parser.description = sys.modules["__main__"].__doc__
    parser.add_argument("--small", action="store_true", default=False, help="a smaller problem, for a quick look")
    return vars(parser.parse_args())


def save(figure, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
    print(f"Saved {path}")
