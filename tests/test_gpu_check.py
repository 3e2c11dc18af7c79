"""Keeps the GPU checks themselves working, and runs them where there is a GPU."""

import subprocess
import sys

import pytest
import torch

from tests import gpu_check, gpu_sim
from tests.support.configs import CONF
from tests.support.paths import ROOT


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


def test_the_stub_runs_every_check_that_it_can_and_every_recipe():
    on_the_stub = {name for _, names in [*gpu_sim.JOBS, *gpu_sim.FIT_JOBS] for name in names}
    assert (gpu_check.CHECKS.keys() | gpu_check.counting_checks().keys()) ^ on_the_stub == {"fp8", "fla"}
    assert {f"fits-{file.stem}" for file in CONF.glob("experiment/*.yaml")} <= on_the_stub


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_all_checks_hold_on_a_gpu():
    subprocess.run([sys.executable, "-m", "tests.gpu_check"], cwd=ROOT, check=True)
