"""What patches/deepspeed.py assumes. DeepSpeed changes torch as it starts, so it runs in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from lightning_rollout.patches import deepspeed as patches
from tests.support.paths import ROOT, search_path


def test_zero_3_on_one_rank():
    """tests/strategies has the weights split between two ranks."""
    variables = {"DS_ACCELERATOR": "cpu", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    variables["PYTHONPATH"] = search_path(ROOT)
    subprocess.run([sys.executable, "-m", __name__], env=os.environ | variables, check=True)
    folder = Path("saved")
    assert (folder / patches.TAG_FILE).read_text() == patches.TAG
    (file,) = patches.optimizer_files(folder)
    assert "optimizer_state_dict" in torch.load(file, weights_only=False)


def test_lightning_gives_the_state_that_tag():
    from lightning.pytorch.strategies import deepspeed

    assert f'tag="{patches.TAG}"' in Path(deepspeed.__file__).read_text()


def partition_and_save():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which would take a minute to compile
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = torch.nn.Linear(2, 3, bias=False)
    whole = model.weight.detach().clone()
    adam = torch.optim.AdamW(model.parameters())
    assert not patches.is_partitioned(model.weight) and patches.fp32_partitions(adam) is None
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=adam, config=config)

    assert patches.is_partitioned(model.weight)
    assert patches.whole_shape(model.weight) == (3, 2)
    assert patches.partition_length(model.weight) == 6
    assert torch.equal(patches.partition(model.weight), whole.flatten())
    assert patches.partition_group(model.weight).size() == 1
    (stepped,) = patches.fp32_partitions(optimizer)
    assert torch.equal(stepped, whole.flatten()) and not patches.is_partitioned(stepped)
    assert [group["params"] for group in optimizer.param_groups] == [[]]
    engine.save_checkpoint("saved", tag=patches.TAG)


if __name__ == "__main__":
    partition_and_save()
