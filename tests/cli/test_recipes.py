"""Every experiment trains, with a tiny model and few prompts."""

import csv
import json
from pathlib import Path

import pytest
from transformers import AutoProcessor

from lightning_rollout.train import assemble, train
from tests import tiny
from tests.support import agents, images
from tests.support.configs import CONF, settings_of

SMALL = ["engine=transformers", "data.prompts_per_step=2", "rollout.max_completion_length=8", "trainer.max_steps=2"]
LOGGED = {
    "calculator": "tools/failure_frequency",
    "colours": "rewards/similarity/mean",
    "dapo_math": "rewards/math/mean",
    "gsm8k": "rewards/math/mean",
    "gsm8k_lora": "rewards/math/mean",
    "last_word": "rewards/one_word/mean",
    "ppo_sentiment": "critic/loss",
    "recall": "episodes/mean_turns",
}


def test_no_experiment_is_left_out(model_folder):
    """The endpoint's waits for outside agents, as in that feature's own tests."""
    assert {file.stem for file in CONF.glob("experiment/*.yaml")} == {*LOGGED, "endpoint"}
    assert assemble(settings_of("experiment=endpoint", f"model.name={model_folder}"), Path())[2].endpoint.port == 8000


@pytest.mark.parametrize("name", LOGGED)
def test_the_recipe_trains_and_validates(name, model_folder):
    overrides = [f"experiment={name}", *SMALL, "trainer.limit_val_batches=1", "trainer.devices=1"]
    if name == "calculator":
        agents.make_agent_module().save_pretrained(model_folder := Path("agent"))
    elif name == "colours":
        for part in (images.make_model(), AutoProcessor.from_pretrained(images.NAME)):
            part.save_pretrained(model_folder := Path("seeing"))
    elif name.startswith(("gsm8k", "dapo")):  # in their data sets' own columns
        keys = ("prompt", "solution") if name == "dapo_math" else ("question", "answer")
        Path("rows.json").write_text(json.dumps([dict(zip(keys, (word, "1"), strict=True)) for word in tiny.WORDS]))
        overrides.append("data.train=rows.json")
    train(settings_of(*overrides, f"model.name={model_folder}"), Path())
    rows = list(csv.DictReader(Path("metrics.csv").read_text().splitlines()))
    assert len([row for row in rows if row[LOGGED[name]]]) == 2
    assert max(float(row["sampling/sampling_logp_difference/mean"] or 0) for row in rows) < 0.1
    assert any(row["val/reward"] for row in rows)
    assert Path("model/adapter").exists() == (name == "gsm8k_lora")
