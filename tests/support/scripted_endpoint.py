"""An endpoint's run in processes of its own, for the test that kills one."""

import json
import sys
from pathlib import Path

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_rollout import Endpoint
from tests.runs import fit
from tests.support.agents import make_agent_module
from tests.support.serving import KEY


class Journal(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        with Path(f"trained-{trainer.global_rank}.jsonl").open("a") as journal:
            for group in batch.groups:
                print(json.dumps([trainer.global_step, group.prompt.content]), file=journal)


if __name__ == "__main__":
    port, devices, steps = map(int, sys.argv[1:])
    data = {"train": Endpoint(port=port, api_key=KEY), "prompts_per_step": 2, "chat": None}
    callbacks = [Journal(), ModelCheckpoint("checkpoints", "last", every_n_train_steps=2, enable_version_counter=False)]
    options = {"devices": devices, "max_steps": steps, "enable_checkpointing": True}
    fit("transformers", make_agent_module(), data, {"reward_funcs": None}, callbacks, **options)
