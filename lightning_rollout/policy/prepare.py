"""Readies a Hugging Face model for training, and tests on the model itself whether it can take token trees."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.errors import InputError
from lightning_rollout.policy.attention import TREE_ATTENTION, TokenForest
from lightning_rollout.policy.head import LogitTransform, head_logprobs
from lightning_rollout.policy.logprobs import head_input, padded_states, tree_states, uses_trees
from lightning_rollout.records import Completion, MicroBatch, Sampling
from lightning_rollout.weights.export import unwrap

_RANDOM_IN_TRAINING = ("dropout", "layerdrop", "jitter_noise")


def train_without_noise(model: nn.Module) -> None:
    """Train mode, because eval mode turns gradient checkpointing off. No dropout, because the engine has none."""
    model.train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and any(word in name for word in _RANDOM_IN_TRAINING):
                setattr(module, name, 0.0)


def fp32_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Rotary frequencies and the like, to restore after a half-precision Trainer has rounded them."""
    return {name: buffer for name, buffer in model.named_buffers() if buffer.dtype == torch.float32}


def restore_buffers(model: nn.Module, originals: dict[str, Tensor]) -> None:
    saved = model.state_dict().keys()  # these may have come from a checkpoint since
    for name, original in originals.items():
        buffer = model.get_buffer(name)
        if buffer.dtype != original.dtype and name not in saved:
            buffer.data = original.to(buffer.device)


def check_exportable(model: nn.Module) -> None:
    """Weights reach the engine as plain tensors, and adapters as base + delta, which holds for plain LoRA alone."""
    base = unwrap(model)
    if getattr(base.config, "quantization_config", None):
        raise InputError("A quantised model cannot be trained. Use its unquantised checkpoint.")
    for config in getattr(model, "peft_config", {}).values():
        variants = ("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices", "target_parameters")
        unsupported = [name for name in (*variants, "alora_invocation_tokens") if getattr(config, name, None)]
        if config.peft_type != "LORA" or unsupported:
            raise InputError(f"Only plain LoRA can be trained, not {unsupported or config.peft_type}.")
    if any(hasattr(layer, "get_base_layer") for layer in (base.get_input_embeddings(), base.get_output_embeddings())):
        raise InputError("LoRA on the embedding or the output head is not supported.")


@torch.no_grad()
def check_head(model: nn.Module) -> None:
    """The chunked head must give the model's own logprobs."""
    base = unwrap(model)
    tokens = _probe(base).input_ids[None]
    expected = base(input_ids=tokens, use_cache=False).logits[0].float().log_softmax(dim=-1).max(dim=-1)
    head, hidden = base.get_output_embeddings(), head_input(base, input_ids=tokens)[0]
    transform = LogitTransform.of(base.config)
    if not _agree(head_logprobs(hidden, head, expected.indices, transform, Sampling(1))[0], expected.values, base):
        raise InputError(
            f"{type(base).__name__} changes its logits after the output head in a way that is not supported."
        )


@torch.no_grad()
def enable_trees(model: nn.Module) -> str | None:
    """Switches to tree attention if the model then computes what it did before. Otherwise returns why not."""
    base = unwrap(model)
    if uses_trees(base):
        return None
    config, original = base.config.get_text_config(), base.config._attn_implementation
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := layer_types - {"full_attention", "sliding_attention"}:
        return f"it has {sorted(others)} layers"
    microbatch = _probe(base)
    forest = TokenForest(microbatch.position_ids, microbatch.subtree_ends)
    base.set_attn_implementation("eager")  # the reference: SDPA leaves out soft caps
    expected = padded_states(base, microbatch)
    try:
        base.set_attn_implementation(TREE_ATTENTION)
        states = tree_states(base, microbatch, forest)
    except Exception as error:  # whatever the model cannot take, padded rows remain right
        reason = f"{type(error).__name__}: {error}"
    else:
        slides = getattr(config, "sliding_window", None) and (not layer_types or "sliding_attention" in layer_types)
        if len(forest.windows_used) != config.num_hidden_layers:
            reason = "not every layer uses Transformers' attention interface"
        elif slides and not any(forest.windows_used):
            reason = "its sliding window is applied only through a mask"
        elif not _agree(states, expected, base):
            reason = "its output changed when prefixes were shared"
        else:
            return None
    base.set_attn_implementation(original)
    return reason


def _probe(model: Any) -> MicroBatch:
    """Two small trees, so that a token which sees a sibling or another tree gives itself away."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    first, second, *answers = torch.randint(vocabulary, (6, 6), generator=torch.Generator().manual_seed(0)).tolist()
    samples = [
        Sample(Completion(prompt, answer, [0.0] * len(answer), "length", 0), 0.0)
        for prompt, answer in zip((first, first, second, second), answers, strict=True)
    ]
    return pack(samples, Sampling(1), loss_weight=0.0, max_tokens=64)[0].to(model.device)


def _agree(actual: Tensor, expected: Tensor, model: Any) -> bool:
    exact = model.dtype == torch.float32 and torch.get_float32_matmul_precision() == "highest"
    return bool((actual - expected).float().norm() <= (1e-3 if exact else 0.1) * expected.float().norm() + 1e-4)
