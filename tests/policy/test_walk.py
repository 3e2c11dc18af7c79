"""Layers that take a forest in chunks give the gradient that they give for all of it at once."""

import random
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from lightning_rollout import token_logprobs
from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.policy import prepare
from lightning_rollout.policy.layers import decoder_layers, enable_checkpointing
from lightning_rollout.records import Chunking, Completion, Sampling
from tests import tiny
from tests.tiny import CPU

KINDS = ["llama", "gemma2", "gpt2", "gpt_oss", "lfm2", "qwen3_next", "nemotron_h", "falcon_h1"]


def on_trees(kind, **changes):
    model = tiny.make_model(kind, **changes)
    prepare.train_without_noise(model)
    assert prepare.enable_trees(model, CPU) is None
    return model


def packed(paths):
    samples = [Sample([Completion(path[:1], path[1:], [0.0] * (len(path) - 1), "length", 0)], 0.0) for path in paths]
    (microbatch,) = pack(samples, Sampling(1), 1.0, 1 << 20)
    return microbatch


def random_forest(generator):
    """Each path leaves an earlier one somewhere, so that chunks begin and end at all kinds of places."""
    paths = [generator.choices(range(tiny.VOCABULARY), k=60)]
    for _ in range(generator.randint(0, 7)):
        earlier = generator.choice(paths)
        shared = generator.choice([0, 1, len(earlier) - 2, generator.randint(0, len(earlier))])
        paths.append(earlier[:shared] + generator.choices(range(tiny.VOCABULARY), k=generator.choice([2, 3, 25])))
    return packed(paths)


def gradient(model, microbatch):
    """Of a loss that needs each whole sequence, and the entropy."""
    model.zero_grad()
    logprobs = token_logprobs(model, microbatch)
    sums = torch.zeros(len(microbatch.sample_ids)).index_add(0, microbatch.sample_index, logprobs)
    ((sums / 50).square().sum() + microbatch.entropy.mean()).backward()
    return tiny.flat_gradient(model)


@pytest.mark.parametrize("kind", KINDS)
def test_any_cut_gives_the_unsplit_gradient(kind):
    model = on_trees(kind)
    for seed in range(6):
        generator = random.Random(f"{kind} {seed}")
        microbatch = random_forest(generator)
        chunking = Chunking(generator.choice([7, 16, 45]))
        assert (
            tiny.relative_error(gradient(model, replace(microbatch, chunking=chunking)), gradient(model, microbatch))
            < 1e-4
        )


@pytest.mark.parametrize("kind", ["mistral", "qwen3_5_text"])
@torch.no_grad()
def test_chunks_shorter_than_a_window_or_a_convolution(kind):
    model = on_trees(kind)
    microbatch = random_forest(random.Random(0))
    actual = token_logprobs(model, replace(microbatch, chunking=Chunking(1)))
    torch.testing.assert_close(actual, token_logprobs(model, microbatch), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("lora", "checkpointed"), [(True, False), (False, True)])
def test_each_token_runs_once_and_once_more_for_the_backward_pass(lora, checkpointed):
    model = on_trees("qwen3_5_text")
    microbatch = random_forest(random.Random(0))
    layer = model.model.layers[1]
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    expected = gradient(model, microbatch)
    if checkpointed:
        enable_checkpointing(model)
    calls = []
    layer.mlp.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[0].shape[1]))
    assert tiny.relative_error(gradient(model, replace(microbatch, chunking=Chunking(16))), expected) < 1e-4
    assert sum(calls) == 2 * len(microbatch.input_ids) and max(calls) <= 16
    assert layer.gradient_checkpointing == checkpointed and "forward" not in vars(layer)


def test_layers_keep_only_their_inputs_and_the_keys_and_values_that_later_chunks_read():
    model = on_trees("llama")
    prompt = [2] * 257
    microbatch = replace(packed([prompt + [3 + number] * 65 for number in range(8)]), chunking=Chunking(64))
    kept = {}
    in_layer = []
    for layer in decoder_layers(model).values():
        layer.register_forward_pre_hook(lambda *_: in_layer.append(True))
        layer.register_forward_hook(lambda *_: in_layer.clear())

    def keep(tensor):
        if in_layer:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        token_logprobs(model, microbatch)
    tokens = len(microbatch.input_ids)
    inputs = 2 * tokens * 64 * 4
    keys_and_values = 2 * 2 * 32 * 4
    assert inputs < sum(storage.nbytes() for storage in kept.values()) < inputs + 0.8 * tokens * keys_and_values
