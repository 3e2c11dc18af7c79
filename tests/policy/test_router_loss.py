"""The auxiliary loss of a mixture's routers."""

from dataclasses import replace

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from lightning_rollout import PolicyModule, TransformersEngine, token_logprobs
from lightning_rollout.data.packing import Sample, filler, pack
from lightning_rollout.errors import InputError
from lightning_rollout.policy import prepare
from lightning_rollout.policy.layers import enable_checkpointing
from lightning_rollout.records import Chunking, Sampling
from tests import families, tiny
from tests.runs import fit, make_module
from tests.support.strategies import started
from tests.tiny import CPU

GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}


def loss_of_row(model, turn):
    """Transformers' own, for that row alone."""
    ids = torch.tensor([[*turn.prompt_ids, *turn.token_ids[:-1]]])
    outputs = model(ids, output_router_logits=True, use_cache=False)
    if getattr(outputs, "aux_loss", None) is not None:
        return outputs.aux_loss
    scores = outputs.router_logits  # of a family that has no such loss there
    logits = [one.log() for one in scores] if model.config.model_type == "gemma4" else scores
    return load_balancing_loss_func(tuple(logits), 4, 2)


def mean_over_tokens(model, turns):
    total = sum(loss_of_row(model, turn) * len(turn.token_ids) for turn in turns)
    return total / sum(len(turn.token_ids) for turn in turns)


def gradient(model, loss):
    parameters = list(model.parameters())
    return torch.cat([one.flatten() for one in torch.autograd.grad(loss, parameters, materialize_grads=True)])


def readied(model, trees=True):
    prepare.train_without_noise(model)
    if trees:
        assert prepare.enable_trees(model, CPU) is None
    prepare.enable_router_loss(model, CPU)
    return model


def ours(model, microbatches):
    for microbatch in microbatches:
        token_logprobs(model, microbatch)
    return sum((one.router_loss * one.loss_weights).sum() for one in microbatches)


@pytest.mark.parametrize(
    ("family", "trees", "checkpointed"),
    [
        ("qwen3_moe", True, False),
        ("qwen3_moe", False, True),
        ("mixtral", True, True),
        ("gpt_oss", True, True),
        ("qwen3_next", True, True),
        ("deepseek_v3", True, False),
        ("nemotron_h", True, True),
        ("gemma4", True, False),  # whose routers give probabilities
    ],
)
def test_it_is_transformers_loss_of_each_row_however_they_are_packed(family, trees, checkpointed):
    changes = GEMMA_EXPERTS if family == "gemma4" else {}
    reference = families.make_model(family, **changes).eval()
    samples = tiny.make_samples(prompts=2, longest=30)
    turns = [sample.turns[0] for sample in samples]
    expected = mean_over_tokens(reference, turns)
    expected_gradient = gradient(reference, expected)
    policy = readied(families.make_model(family, **changes), trees)
    if checkpointed:
        enable_checkpointing(policy)
    for max_tokens, chunking in ((90, None), (4096, Chunking(50))):
        microbatches = pack(samples, Sampling(1), 1 / sum(len(turn.token_ids) for turn in turns), max_tokens)
        microbatches[0].chunking = chunking
        actual = ours(policy, [*microbatches, filler(Sampling(1))])
        assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
        assert tiny.relative_error(gradient(policy, actual), expected_gradient) < 1e-4


def test_calls_that_go_on_from_each_other_are_one_sequence():
    first, *_, other = (sample.turns[0] for sample in tiny.make_samples(prompts=2, longest=10))
    second = replace(first, prompt_ids=[*first.prompt_ids, *first.token_ids, 7, 8])
    policy = readied(families.make_model("mixtral"))
    (microbatch,) = pack([Sample([first, second, other], 0.0)], Sampling(1), 1.0, 4096)
    token_logprobs(policy, microbatch)
    expected = [loss_of_row(policy, turn).expand(len(turn.token_ids)) for turn in (second, second, other)]
    torch.testing.assert_close(microbatch.router_loss, torch.cat(expected))


class OwnLoss(PolicyModule):
    def loss(self, microbatch):
        return 0 * token_logprobs(self.model, microbatch).sum()


class OwnStep(PolicyModule):
    def training_step(self, batch, batch_idx):
        return sum(self.loss(microbatch) for microbatch in batch)


@pytest.fixture(scope="module")
def mixture_engine(tmp_path_factory):
    with started(TransformersEngine(), families.save("mixtral", tmp_path_factory.mktemp("mixtral"))) as engine:
        yield engine


@pytest.mark.filterwarnings("ignore:.*(reward|vary|varies)")
@pytest.mark.parametrize("cls", [PolicyModule, OwnLoss])
def test_a_fit_adds_it_for_samples_without_an_advantage_too_and_logs_it(mixture_engine, cls):
    def constant(completions, **_):
        return [1.0] * len(completions)

    module = make_module(families.make_model("mixtral"), cls, router_aux_loss_coef=0.5)
    run = fit(mixture_engine, module, {"max_tokens_per_microbatch": 40}, {"reward_funcs": constant}, max_steps=1)
    reference = families.make_model("mixtral").eval()
    expected = mean_over_tokens(reference, [episode.turns[0] for episode in run.episodes])
    assert run.metrics[0]["aux_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert tiny.relative_error(run.gradients[0], gradient(reference, 0.5 * expected)) < 1e-4


def test_a_step_that_would_leave_it_out_is_refused(mixture_engine):
    with pytest.raises(InputError, match="`router_aux_loss_coef` added no loss"):
        fit(mixture_engine, make_module(families.make_model("mixtral"), OwnStep, router_aux_loss_coef=0.5))


def test_it_is_refused_without_routers_and_below_zero():
    with pytest.raises(InputError, match="LlamaForCausalLM has no routers"):
        fit("transformers", make_module(router_aux_loss_coef=0.1))
    with pytest.raises(InputError, match="`router_aux_loss_coef` must be a number of at least 0"):
        make_module(router_aux_loss_coef=-1)


def test_reentrant_checkpointing_which_would_lose_its_gradient_is_refused():
    policy = readied(families.make_model("mixtral"))
    policy.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(InputError, match="use_reentrant=False"):
        token_logprobs(policy, prepare.probe(policy, CPU))
