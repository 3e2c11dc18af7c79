"""What a training pass launches, waits for and holds, at a real model's size."""

import random
from dataclasses import replace

import lightning as L
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_rollout import PolicyGradient, PolicyModule, token_logprobs
from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.policy.fusion import fuse_head
from lightning_rollout.policy.logprobs import padded_inputs
from lightning_rollout.records import Chunking, Completion, Sampling
from lightning_rollout.training.budget import Demand
from lightning_rollout.training.fitting import Fitting
from lightning_rollout.training.policy import Policy
from tests import tiny
from tests.gpu import require
from tests.gpu.real_sizes import config_of, without_checks_of_values
from tests.stub_gpu.counts import Counts


def gsm8k_rollout(prompts):
    """Eight answers to each prompt, of GSM8K's lengths."""
    generator, samples = random.Random(0), []
    for _ in range(prompts):
        prompt = [1] * 24 + generator.choices(range(9, 999), k=generator.randint(40, 130))
        for _ in range(8):
            answer = generator.choices(range(9, 999), k=generator.randint(120, 512))
            samples.append(Sample([Completion(prompt, answer, [0.0] * len(answer), "stop", 0)], 1.0))
    return samples


def readied(config):
    """The model as a run leaves it before its first step, and the token budget that the run would choose."""
    with torch.device("cuda"):
        module = PolicyModule(AutoModelForCausalLM.from_config(config), tokenizer=tiny.make_tokenizer())
    trainer = L.Trainer(devices=1, precision="bf16-mixed", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(module)
    module.trainer, trainer.state.fn = trainer, "fit"
    policy = Policy(trainer, module, replay_routing=False)
    trainer.strategy.setup_optimizers(trainer)
    with without_checks_of_values():
        policy.ready(offload=False)
    demand = Demand(
        longest=700, certain=700, group=4300, max_tokens=None, offload_activations=None, context_parallel_size=1
    )
    return module.model, trainer.optimizers[0], Fitting(trainer, policy, demand).budget.tokens


def count_passes(model, microbatches):
    """Those of a second round, when all has been compiled."""
    for _ in range(2):
        before = Counts.now()
        for microbatch in microbatches:
            microbatch = microbatch.to("cuda")
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                loss = PolicyGradient().loss(token_logprobs(model, microbatch), microbatch)
            loss.backward()
    return Counts.now().since(before)


def check_launches(device):
    """For a step of the gsm8k recipe. The control has 4,096 tokens in a micro-batch, and an unfused head."""
    model, optimizer, budget = readied(config_of("Qwen/Qwen2.5-0.5B-Instruct"))
    samples = gsm8k_rollout(64)
    tokens = sum(len(sample.turns[0].token_ids) for sample in samples)
    count_passes(model, pack(samples[:8], Sampling(512), 1.0, budget))
    optimizer.step()  # makes Adam's state, beside which the passes must fit
    ours = count_passes(model, pack(samples, Sampling(512), 1.0, budget))
    fuse_head(model, False)
    small = count_passes(model, pack(samples, Sampling(512), 1.0, 4096))
    finding = (
        f"{ours.launches / tokens:.3f} launches for a trained token, with {budget} in a micro-batch "
        f"(with 4096 and an unfused head: {small.launches / tokens:.3f})"
    )
    return require(ours.launches <= small.launches / 4, finding)


def check_syncs(device):
    """None in a pass, dense, hybrid or with experts. In the control, the experts stay in fp32."""
    mixture = AutoConfig.for_model("qwen3_moe", num_hidden_layers=2)  # two of Qwen3-30B-A3B's layers
    microbatches = pack(gsm8k_rollout(2), Sampling(512), 1.0, 4096)
    dense = count_passes(readied(config_of("HuggingFaceTB/SmolLM2-135M-Instruct"))[0], microbatches)
    model = readied(tiny.make_model("qwen3_5_text", vocab_size=1000).config)[0]
    hybrid = count_passes(model, microbatches)
    chunked = count_passes(model, [replace(microbatches[0], chunking=Chunking(1024, offload=True))])
    model = readied(mixture)[0]
    experts = count_passes(model, microbatches)
    before = Counts.now()
    padded_inputs(microbatches[0].to("cuda"))
    padding = Counts.now().since(before)
    model.set_experts_implementation("grouped_mm")
    in_fp32 = count_passes(model, microbatches)
    finding = (
        f"{dense.syncs} dense, {hybrid.syncs} hybrid, {chunked.syncs} in offloaded chunks, "
        f"{experts.syncs} with experts, {padding.syncs} for padded rows (fp32: {in_fp32.syncs})"
    )
    return require(
        dense.syncs == hybrid.syncs == chunked.syncs == experts.syncs == padding.syncs == 0 < in_fp32.syncs, finding
    )
