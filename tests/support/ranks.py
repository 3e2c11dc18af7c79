"""Starts `scripted_ranks` on two ranks, and reads what each reports."""

import json
import os
import subprocess
import sys

from tests.support.paths import ROOT, search_path

SCRIPT = ["-m", "tests.support.scripted_ranks"]
ENVIRONMENT = os.environ | {"PYTHONPATH": search_path(ROOT), "CUDA_VISIBLE_DEVICES": ""}


def torchrun(folder, *arguments):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    return subprocess.run([sys.executable, *launcher, *SCRIPT, *arguments], env=ENVIRONMENT, cwd=folder).returncode


def reports(folder, name):
    return [json.loads((folder / f"{name}-{rank}.json").read_text()) for rank in range(2)]
