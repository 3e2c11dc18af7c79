"""Keeps the GPU checks themselves working, and runs them where there is a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import gpu_check


@pytest.mark.parametrize(
    ("name", "finding"),
    [
        ("transfer", "bit for bit"),
        ("gradients-gemma2", "relative error"),
        ("sleep-transformers", "sleep frees"),
        ("learning-transformers", "reward"),
    ],
)
def test_the_check_holds_on_this_machine(name, finding):
    assert finding in gpu_check.CHECKS[name][0](torch.device("cuda:0" if torch.cuda.is_available() else "cpu"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_all_checks_hold_on_a_gpu():
    subprocess.run([sys.executable, "-m", "tests.gpu_check"], cwd=Path(__file__).parents[1], check=True)
