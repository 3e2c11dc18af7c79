"""Runs a command on the stub GPU: `python -m tests.stub_gpu [--cards 2] [--gib 24] compute|count <command ...>`."""

import argparse
import subprocess
import sys

from tests.stub_gpu.machine import CARD_MIB, Machine

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cards", type=int, default=1)
parser.add_argument("--gib", type=int, choices=CARD_MIB, default=80)
parser.add_argument("mode", choices=("compute", "count"))
parser.add_argument("command", nargs=argparse.REMAINDER)
options = parser.parse_args()
with Machine(options.mode, options.cards, options.gib).environment() as environment:
    sys.exit(subprocess.call(options.command, env=environment))
