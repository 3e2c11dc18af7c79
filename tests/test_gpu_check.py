"""Keeps the GPU checks themselves working, and runs them where there is a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lightning_rollout import TransformersEngine
from tests import gpu_check


@pytest.mark.parametrize(
    ("check", "arguments", "finding"),
    [
        (gpu_check.check_transfer, (), "bit for bit"),
        (gpu_check.check_gradients, ("gemma2",), "relative error"),
        (gpu_check.check_sleep_and_sync, (TransformersEngine,), "sleep frees"),
        (gpu_check.check_learning, (TransformersEngine,), "reward"),
    ],
)
def test_the_check_holds_on_a_cpu(check, arguments, finding):
    assert finding in check(torch.device("cpu"), *arguments)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_all_checks_hold_on_a_gpu():
    subprocess.run([sys.executable, "-m", "tests.gpu_check"], cwd=Path(__file__).parents[1], check=True)
