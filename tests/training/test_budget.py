"""What the memory plan chooses for an 8B model's tokens, and whole runs whose trees exceed the budget."""

from dataclasses import replace

import pytest
import torch

from lightning_rollout import make_algorithm
from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.errors import InputError
from lightning_rollout.policy.activations import TokenBytes
from lightning_rollout.records import Completion, Sampling
from lightning_rollout.training.budget import Demand, Planner, Room
from lightning_rollout.training.memory_plan import pass_plan
from tests import tiny
from tests.runs import fit, make_module
from tests.support.adapters import all_linear

GIB = 1 << 30
TOKEN = TokenBytes(all_layers=9e6, one_layer=25e4, inputs=3e5, keys=15e4, at_the_head=4e4, in_a_layer=3e4, layers=36)


@pytest.fixture(scope="module")
def run(transformers_engine, tmp_path_factory):
    return fit(transformers_engine, max_steps=1, default_root_dir=tmp_path_factory.mktemp("run")).rollout.run


def planner(run, longest, group=None, **settings):
    demand = Demand(longest, longest, group or longest, None, None, context_parallel_size=1)
    return Planner(run.trainer, run.policy, replace(demand, **settings), TOKEN)


@pytest.mark.parametrize(
    ("gib", "longest", "group", "checkpointing", "offload"),
    [(60, 1000, 4000, False, False), (12, 1000, 4000, True, False), (60, 64_000, 128_000, False, True)],
)
def test_it_takes_the_fastest_settings_that_hold_a_whole_group(run, gib, longest, group, checkpointing, offload):
    chooser = planner(run, longest, group)
    budget = chooser.fit(Room(gib * GIB, 500 * GIB))
    assert (budget.checkpointing, budget.chunking.offload) == (checkpointing, offload)
    assert budget.most_tokens >= group
    assert 0.75 * gib * GIB < sum(chooser.needs(budget).values()) < 0.9 * gib * GIB


def test_without_the_host_memory_for_a_group_it_still_holds_a_sequence(run):
    budget = planner(run, 64_000, 128_000).fit(Room(60 * GIB, 1 * GIB))
    assert not budget.chunking.offload and 64_000 <= budget.most_tokens < 128_000


def test_adapted_experts_count_for_every_layer_unless_it_is_recomputed(run, monkeypatch):
    model = make_module(tiny.make_model("qwen3_moe", num_hidden_layers=3), peft_config=all_linear()).model
    monkeypatch.setattr(type(run.policy), "model", model)
    plans = [pass_plan(run.trainer, run.policy, 1, 0, 0, recomputes) for recomputes in (False, True)]
    one_layer = 4 * (4 * 3 * 64 * 64 + 4 * 64)  # four experts and their router, in fp32
    assert [plan["experts with their adapters"] for plan in plans] == [4 * one_layer, 2 * one_layer]


def test_explicit_settings_win(run, monkeypatch):
    monkeypatch.setattr(run.policy, "may_checkpoint", False)
    budget = planner(run, 64_000, max_tokens=3000, offload_activations=False).fit(Room(12 * GIB, 500 * GIB))
    assert (budget.tokens, budget.checkpointing, budget.chunking.offload) == (3000, False, False)


@pytest.mark.parametrize(
    ("settings", "host", "remedy"),
    [({"offload_activations": False}, 500, "`offload_activations=True`"), ({}, 10, "26.82 GiB of host memory")],
)
def test_only_what_cannot_fit_is_refused_with_what_to_change(run, settings, host, remedy):
    planner(run, 64_000).refuse_what_cannot_fit(Room(12 * GIB, 500 * GIB))
    with pytest.raises(InputError, match=f"64000 tokens needs .* leave 12.00 GiB.*{remedy}"):
        planner(run, 64_000, **settings).refuse_what_cannot_fit(Room(12 * GIB, host * GIB))


@pytest.mark.parametrize(
    ("prompt", "grow_to", "sizes"), [(500, 10_000, [900]), (500, 700, [700, 700]), (20, 10_000, [120] * 4)]
)
def test_a_micro_batch_grows_only_to_share_a_long_prefix(prompt, grow_to, sizes):
    samples = [Sample([Completion([9] * prompt, [first] * 51, [0.0] * 51, "length", 0)], 0.0) for first in range(8)]
    assert [len(one.input_ids) for one in pack(samples, Sampling(1), 1.0, 128, grow_to=grow_to)] == sizes


@pytest.mark.parametrize("algorithm", ["gspo", "ppo"])
def test_a_long_prompt_runs_once_within_the_budget_and_gives_the_unsplit_update(transformers_engine, algorithm):
    rows = [{"prompt": " ".join(tiny.WORDS[first:] + tiny.WORDS)} for first in range(2)]

    def trained(max_tokens):
        module = make_module(algorithm=make_algorithm(algorithm, beta=0.1, num_iterations=1, num_minibatches=1))
        calls = []
        module.model.model.layers[0].mlp.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].shape[1]))
        module.on_train_batch_start = lambda *_: calls.clear()
        data = {"train": rows, "prompts_per_step": 2, "max_tokens_per_microbatch": max_tokens}
        return fit(transformers_engine, module, data, max_steps=1), calls

    (whole, _), (cut, calls) = trained(4096), trained(32)
    assert tiny.relative_error(cut.gradients[0], whole.gradients[0]) < 1e-4
    assert max(calls) <= 32 and sum(calls) <= 2 * 2 * (117 + 4 * 7)
    for field in ("ref_logprobs", "logprobs"):
        sums = (sum(getattr(one, field).sum() for one in run.batches[0][1]) for run in (cut, whole))
        torch.testing.assert_close(*sums)


@pytest.mark.parametrize(
    ("kind", "rollout", "message"),
    [
        ("llama", {"context_parallel_size": 2}, "must divide the Trainer's 1 ranks"),
        ("llama", {"offload_activations": "yes"}, "True, False or None"),
        ("bloom", {"offload_activations": True}, "BloomForCausalLM cannot: it runs on padded rows"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_an_engine_starts(kind, rollout, message):
    with pytest.raises(InputError, match=message):
        fit("transformers", make_module(tiny.make_model(kind)), rollout=rollout)
