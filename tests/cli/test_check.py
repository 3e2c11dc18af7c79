"""`lightning-rollout check`."""

import json
import re
from pathlib import Path

import pytest

from lightning_rollout.cli.check import check
from lightning_rollout.cli.memory_plan import engine_plan, trainer_plan
from lightning_rollout.engines.process.client import EngineProcess
from lightning_rollout.errors import InputError, RewardError
from lightning_rollout.train import assemble
from tests import tiny
from tests.support.configs import settings_of


@pytest.fixture
def checked(model_folder, capsys, monkeypatch):
    def run(*overrides):
        parts = assemble(
            settings_of(f"model.name={model_folder}", "data.train=rows.json", "data.val=val.json", *overrides), Path()
        )
        check(*parts)
        assert all(parameter.is_meta for parameter in parts[1].parameters())
        return capsys.readouterr().out, parts

    rows = [{"prompt": " ".join(["w1"] * length), "answer": "w2"} for length in (1, 2, 3, 9)]
    Path("rows.json").write_text(json.dumps(rows[:3]))
    Path("val.json").write_text(json.dumps(rows[3:]))
    monkeypatch.setattr(EngineProcess, "__init__", lambda *_: pytest.fail("an engine started"))
    return run


def test_it_shows_the_prompt_the_lengths_and_each_rewards_score(checked):
    output, _ = checked("data.system_prompt=w5", "rollout.reward_funcs=[exact_match,format]")
    assert "<s> <system> w5 </s> <user> w1 </s> <assistant>" in output
    assert "train: 3 prompts of 8 to 10, median 9" in output and "val: 1 prompts of 16 to 16" in output
    assert "exact_match, in a worker process: 1 for 'w2', 0 for 'I do not know.'" in output
    assert "format, in a worker process: 0 for 'w2'" in output
    assert "model.learning_rate: 1e-06" in output and "rollout.max_completion_length: 256" in output


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        (["rollout.reward_funcs=mine.py:broken"], RewardError, "'broken' failed.*KeyError: 'level'"),
        (["rollout.reward_funcs=mine.py:single"], RewardError, "one score for each"),
        (["rollout.max_completion_length=600"], InputError, "no room"),
        (["engine=vllm", "engine.tensor_parallel_size=2"], InputError, "must divide"),
    ],
)
def test_what_would_fail_in_the_run_fails_here(checked, overrides, error, message):
    Path("mine.py").write_text("def broken(**row):\n    return row['level']\ndef single(completions):\n    return 1\n")
    with pytest.raises(error, match=message):
        checked("data.chat=false", *overrides)


def test_the_plan_follows_the_algorithm_the_adapter_and_the_sharding(checked):
    def plan(*overrides):
        small = ["experiment=last_word", "data.chat=false", "trainer.precision=32-true"]
        small += ["data.prompts_per_step=4", "rollout.max_completion_length=10"]
        output, (*_, rollout) = checked(*small, *overrides)
        assert re.search(r"peak without the KV cache is [\d.]+ GiB", output)
        return trainer_plan(rollout.run), engine_plan(rollout.run)

    size, (own, engine) = 4 * tiny.make_model().num_parameters(), plan()
    assert (own["weights"], own["optimizer"], own["reference"], engine["weights"]) == (size, 2 * size, 0, size)
    assert engine["KV cache, up to 640 tokens"] == 640 * 2 * 2 * 32 * 4
    ppo = plan("algorithm=ppo", "+algorithm.beta=0.1")[0]
    assert ppo["weights"] == pytest.approx(2 * size, rel=0.01) and ppo["reference"] == size
    assert plan("model=lora", "model.peft_config.r=1")[0]["optimizer"] < size / 10
    assert plan("trainer=fsdp", "trainer.devices=2", "trainer.accelerator=cpu")[0]["optimizer"] == size
    assert plan("trainer=deepspeed", "trainer.strategy.stage=1", "trainer.devices=2")[0]["gradients"] == size


def test_tools_are_in_the_first_prompt_and_a_run_that_cannot_fit_is_told_so(checked):
    output, _ = checked("rollout.tools=[tests.support.agents:add]", f"data.max_tokens_per_microbatch={10**10}")
    assert "<unk>" in output.partition("Tokens in a prompt")[0] and "will not fit" in output
