"""Replaying the experts that the engine chose."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from lightning_rollout import TransformersEngine, VLLMEngine, token_logprobs
from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.errors import EngineError, InputError
from lightning_rollout.policy import prepare, routing
from lightning_rollout.records import Sampling
from tests import tiny
from tests.runs import fit, make_module
from tests.tiny import CPU

MIXTURES = {
    "qwen3_moe": {"num_experts": 16, "mlp_only_layers": [1], "num_hidden_layers": 3},
    "mixtral": {"num_local_experts": 8},
    "glm4_moe": {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "moe_intermediate_size": 32},
}


def mixture(kind="qwen3_moe"):
    return tiny.make_model(kind, **MIXTURES[kind])


@pytest.fixture(scope="module")
def recording_engine():
    engine = TransformersEngine(dtype="bfloat16", max_batch_tokens=300)
    engine.start(mixture(), 128, record_routing=True)
    with closing(engine):
        yield engine


@pytest.mark.parametrize("trees", [True, False])
@torch.no_grad()
def test_replay_removes_the_large_gaps_that_flipped_experts_cause(recording_engine, trees):
    model = mixture()
    tiny.wake(recording_engine, model)
    prompts = [list(range(2, length)) for length in (5, 5, 20, 20, 31)] * 4
    completions = tiny.generate(recording_engine, prompts, Sampling(40, stop_ids=(tiny.EOS,)))
    (microbatch,) = pack([Sample([one], 0.0) for one in completions], Sampling(1), 1.0, 4096)
    if trees:
        prepare.enable_trees(model, CPU)
    prepare.enable_routing_replay(model, CPU)
    replayed, free = (
        (token_logprobs(model, batch) - batch.sampling_logprobs).abs()
        for batch in (microbatch, replace(microbatch, routed_experts=None))
    )
    assert replayed.max() < 0.2 < free.max()
    assert replayed.mean() < 0.8 * free.mean()


@pytest.mark.parametrize("kind", MIXTURES)
def test_replaying_a_models_own_choices_gives_its_own_gradient_under_checkpointing(kind):
    model = mixture(kind)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    prepare.enable_trees(model, CPU)
    prepare.enable_routing_replay(model, CPU)
    (microbatch,) = pack(tiny.make_samples(longest=20), Sampling(1), 1.0, 4096)

    def gradient(experts):
        model.zero_grad()
        token_logprobs(model, replace(microbatch, routed_experts=experts)).sum().backward()
        return tiny.flat_gradient(model)

    with routing.recording(model) as choices:
        free = gradient(None)
    own = routing.stacked(choices)
    assert tiny.relative_error(gradient(own), free) < 1e-5
    assert tiny.relative_error(gradient(own.roll(1, dims=0)), free) > 0.02


def test_a_run_trains_through_the_engines_experts(recording_engine):
    def watch(_, arguments):
        if torch.is_grad_enabled():
            used.append(arguments[1])

    used, module = [], make_module(mixture())
    module.model.model.layers[2].mlp.experts.register_forward_pre_hook(watch)
    run = fit(recording_engine, module, rollout={"replay_routing": True, "num_generations": 16})
    recorded = [microbatch.routed_experts[:, 2] for _, batch in run.batches for microbatch in batch]
    assert torch.equal(torch.cat(used[1:]), torch.cat(recorded).long())  # the first tests the gradient's flow


def test_replay_is_refused_where_it_would_do_nothing(transformers_engine):
    with pytest.raises(InputError, match="LlamaForCausalLM is none"):
        fit(transformers_engine, rollout={"replay_routing": True})
    with pytest.raises(InputError, match="record_routing=True"):
        fit(transformers_engine, make_module(mixture()), rollout={"replay_routing": True})


def test_vllm_on_a_cpu_says_that_it_cannot_record():
    with pytest.raises(EngineError, match="only on a GPU" if tiny.DEVICE == "cpu" else "cannot use"):
        VLLMEngine().start(mixture(), 64, record_routing=True)
