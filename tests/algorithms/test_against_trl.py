"""Loss and gradient beside the installed TRL's, on the same model and samples."""

import inspect
import random
from dataclasses import replace

import pytest
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.rewards import get_soft_overlong_punishment

from lightning_rollout import PolicyModule, RolloutCallback, make_algorithm, token_logprobs
from lightning_rollout.algorithms.advantages import overlong_penalty
from lightning_rollout.algorithms.aggregation import Totals
from lightning_rollout.data.packing import pack
from lightning_rollout.policy import prepare
from lightning_rollout.records import Sampling
from tests import tiny
from tests.support.paths import ROOT

LONGEST = 24
BOUNDED = {"importance_sampling_clip_min": 0.8, "importance_sampling_clip_max": 1.2}
CORRECTIONS = ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
# Our preset and changes, and TRL's settings.
PAIRS = {
    "grpo": ("grpo", {}, {"loss_type": "dapo"}),
    "sequence mean": ("grpo", {"aggregation": "sequence"}, {"loss_type": "grpo"}),
    "dr_grpo": ("dr_grpo", {}, {"loss_type": "dr_grpo"}),
    "dapo": ("dapo", {}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "gspo": (
        "gspo",
        {},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    "cispo": ("cispo", {"epsilon_high": 0.1}, {"loss_type": "cispo", "epsilon_high": 1.1}),
    "sapo": ("sapo", {}, {"loss_type": "sapo"}),
    "kl": ("grpo", {"beta": 0.5}, {"beta": 0.5}),
    "plain kl": ("grpo", *[{"beta": 0.5, "use_bias_correction_kl": False}] * 2),
    "entropy": ("grpo", *[{"entropy_coef": 0.5}] * 2),
    **{
        mode: ("grpo", ours, {f"vllm_{name}": value for name, value in ours.items()})
        for mode in CORRECTIONS
        for ours in [BOUNDED | {"importance_sampling_mode": mode}]
    },
}


def nearby(seed, scale):
    model = tiny.make_model()
    torch.manual_seed(seed)
    tiny.perturb(model, scale)
    return model


@pytest.fixture(scope="module")
@torch.no_grad()
def samples():
    """With an engine whose logprobs are a little off those of the old policy."""
    made, noise = tiny.make_samples(longest=LONGEST - 3), random.Random(0)
    old = tiny.padded_logprobs(nearby(1, 0.01), [sample.turns[0] for sample in made])
    return [
        one._replace(turns=[replace(one.turns[0], logprobs=[value + noise.gauss(0, 0.15) for value in own.tolist()])])
        for one, own in zip(made, old, strict=True)
    ]


def ours(algorithm, samples, on_policy):
    model, total = tiny.make_model(), 0.0
    prepare.enable_trees(model, tiny.CPU)
    lengths = [len(sample.turns[0].token_ids) for sample in samples]
    totals = Totals(sum(lengths), len(lengths), LONGEST)
    weighted = [one._replace(weight=algorithm.token_weight(n, totals)) for one, n in zip(samples, lengths, strict=True)]
    for microbatch in pack(weighted, Sampling(LONGEST), 1.0, 90):
        with torch.no_grad():
            microbatch.old_logprobs = None if on_policy else token_logprobs(nearby(1, 0.01), microbatch)
            microbatch.ref_logprobs = token_logprobs(nearby(2, 0.02), microbatch) if algorithm.beta else None
        microbatch.kl_coef = algorithm.beta
        loss = algorithm.loss(token_logprobs(model, microbatch), microbatch)
        loss.backward()
        total += loss.item()
    return total, tiny.flat_gradient(model)


def theirs(classes, settings, samples, on_policy, model_folder):
    def padded(rows, side="right"):
        return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_side=side)

    common = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = classes[1](
        "out", max_completion_length=LONGEST, model_init_kwargs={"dtype": "float32"}, **common | settings
    )
    trainer = classes[0](str(model_folder), tiny.low_tokens, config, Dataset.from_list(tiny.make_rows(8)))
    trainer.use_vllm, trainer.current_gradient_accumulation_steps = True, 1
    completions = [sample.turns[0] for sample in samples]
    with torch.no_grad():
        old, reference = (padded(tiny.padded_logprobs(nearby(*how), completions)) for how in ((1, 0.01), (2, 0.02)))
    inputs = {
        "prompt_ids": padded([one.prompt_ids for one in completions], "left"),
        "prompt_mask": padded([[1] * len(one.prompt_ids) for one in completions], "left"),
        "completion_ids": padded([one.token_ids for one in completions]),
        "completion_mask": padded([[1] * len(one.token_ids) for one in completions]),
        "sampling_per_token_logps": padded([one.logprobs for one in completions]),
        "advantages": torch.tensor([sample.advantage for sample in samples]),
        "num_items_in_batch": torch.tensor(sum(len(one.token_ids) for one in completions)),
        "old_per_token_logps": None if on_policy else old,
        "old_logps": old.sum(dim=1),
        "ref_per_token_logps": reference,
    }
    loss = trainer._compute_loss(trainer.model.train(), inputs)
    loss.backward()
    return loss.item(), tiny.flat_gradient(trainer.model)


def assert_alike(first, second):
    assert first[0] == pytest.approx(second[0], rel=1e-4, abs=1e-5)
    assert tiny.relative_error(first[1], second[1]) < 1e-4


@pytest.mark.parametrize("on_policy", [True, False])
@pytest.mark.parametrize("pair", PAIRS)
def test_the_grpo_family(pair, on_policy, samples, model_folder):
    preset, changes, settings = PAIRS[pair]
    settings = {"vllm_importance_sampling_mode": "token_truncate"} | settings
    assert_alike(
        ours(make_algorithm(preset, **changes), samples, on_policy),
        theirs((GRPOTrainer, GRPOConfig), settings, samples, on_policy, model_folder),
    )


def test_rloo(samples, model_folder):
    assert_alike(
        ours(make_algorithm("rloo", importance_sampling_mode=None), samples, False),
        theirs((RLOOTrainer, RLOOConfig), {}, samples, False, model_folder),
    )


def test_the_defaults_in_the_migration_guide():
    guide = (ROOT / "docs/migrating.md").read_text()
    rollout, module = (inspect.signature(one).parameters for one in (RolloutCallback, PolicyModule))
    rows = {
        "`num_generations`": (rollout["num_generations"].default, GRPOConfig.num_generations),
        "`max_completion_length`": (rollout["max_completion_length"].default, GRPOConfig.max_completion_length),
        "`lr_scheduler`": (f"`{module['lr_scheduler'].default}`", f"`{GRPOConfig.lr_scheduler_type}`"),
        "`weight_decay`": (module["weight_decay"].default, GRPOConfig.weight_decay),
        "`importance_sampling_mode`": (
            f"`{make_algorithm('grpo').importance_sampling_mode}`",
            f"`{GRPOConfig.vllm_importance_sampling_mode}`, with vLLM",
        ),
        "`beta` for RLOO": (make_algorithm("rloo").beta, RLOOConfig.beta),
    }
    assert [name for name, (here, trl) in rows.items() if f"| {name} | {here} | {trl} |" not in guide] == []


def test_the_overlong_penalty():
    expected = get_soft_overlong_punishment(20, 5)([[0] * length for length in range(1, 21)])
    assert [overlong_penalty(length, 20, 0.25) for length in range(1, 21)] == pytest.approx(expected)
