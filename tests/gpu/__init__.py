"""The checks behind `tests.gpu_check`. Each returns what it found, or raises.

Each also has a control: it measures a case that is wrong on purpose, and fails unless it can tell the two apart.
"""

import os
import subprocess
import sys

from tests import stub_gpu

MIB, GIB = 1 << 20, 1 << 30
ON_THE_STUB = stub_gpu.mode() is not None  # where a card's memory is RAM, and kernels are interpreted


def require(condition, finding):
    if not condition:
        raise AssertionError(finding)
    return finding


def run_on_two_ranks(module, *arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    subprocess.run([sys.executable, *launcher, "-m", module, *arguments], env=environment, check=True)
