"""Readies a Hugging Face model for training, and tests on the model itself whether it can take token trees."""

import warnings
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException

from lightning_rollout.chat.images import Vision
from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.errors import InputError
from lightning_rollout.policy import routing
from lightning_rollout.policy.attention import TREE_ATTENTION, use_attention
from lightning_rollout.policy.fusion import fuse_head
from lightning_rollout.policy.head import LogitTransform, head_logprobs
from lightning_rollout.policy.logprobs import (
    Inputs,
    in_place_of_head,
    padded_inputs,
    token_logprobs,
    tree_inputs,
    uses_trees,
)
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


class _OutsideAutocast:
    def __init__(self, device: torch.device) -> None:
        self._kind = device.type

    def __bool__(self) -> bool:
        return not torch.is_autocast_enabled(self._kind)


def skip_adapter_casts(model: nn.Module, device: torch.device) -> None:
    """PEFT widens each adapter's input to fp32, which autocast would only narrow again."""
    for layer in model.modules():
        if getattr(layer, "cast_input_dtype_enabled", None) is True:
            vars(layer)["cast_input_dtype_enabled"] = _OutsideAutocast(device)


def fp32_buffers(model: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """Rotary frequencies and the like, to restore after a half-precision Trainer has rounded them.

    Persistent buffers are left out: those may have come from a checkpoint since.
    """
    return [
        (module, name, buffer.detach())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.dtype == torch.float32 and name in module._non_persistent_buffers_set
    ]


def restore_buffers(originals: list[tuple[nn.Module, str, Tensor]]) -> None:
    for module, name, original in originals:
        buffer = module.get_buffer(name)
        if buffer.dtype != original.dtype:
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


def ready_head(model: nn.Module, device: torch.device) -> None:
    """On a GPU it is fused: each of its elementwise steps would otherwise read and write all the logits."""
    fuse_head(model, device.type == "cuda")
    try:
        check_head(model, device)
    except TorchDynamoException as error:  # such as for a missing C compiler
        warnings.warn(f"The output head runs unfused, since torch.compile failed: {error}", stacklevel=1)
        fuse_head(model, False)
        check_head(model, device)


@torch.no_grad()
def check_head(model: nn.Module, device: torch.device) -> None:
    """Our head must give the model's own logprobs."""
    arguments, transform = {"input_ids": probe(model, device).input_ids[None]}, LogitTransform.of(unwrap(model).config)
    with torch.compiler.set_stance("force_eager"):  # a graph traced without hooks on the head would be used again
        logits = model(**arguments, use_cache=False).logits[0]
    expected = logits.float().log_softmax(dim=-1).max(dim=-1)
    actual = in_place_of_head(
        model,
        Inputs(arguments, torch.arange(len(logits), device=device)),
        lambda head, hidden: head_logprobs(hidden, head, expected.indices, transform, Sampling(1))[0],
    )
    if not _agree(actual, expected.values, logits.dtype):
        raise InputError(
            f"{type(unwrap(model)).__name__} changes its logits after the output head in a way that is not supported."
        )


@torch.no_grad()
def enable_routing_replay(model: nn.Module, device: torch.device) -> None:
    """Tests that every router then follows a routing that it would not have chosen."""
    routing.enable_replay(model)
    microbatch, layers = probe(model, device), routing.expert_layers(model)
    experts = min(module.num_experts for _, module in layers.values())
    with routing.recording(model) as choices:
        token_logprobs(model, microbatch)
        forced = (routing.stacked(choices)[:1] + 1) % experts
        microbatch.routed_experts = forced.expand(len(microbatch.input_ids), -1, -1)
        token_logprobs(model, microbatch)
    if not all((choices[depth] == forced[:, depth]).all() for depth in layers):
        raise InputError(f"The routers of {type(unwrap(model)).__name__} do not use top-k, so they cannot be replayed.")


@torch.no_grad()
def enable_trees(model: nn.Module, device: torch.device, vision: Vision | None = None) -> str | None:
    """Switches to tree attention if the model then computes what it did before. Otherwise returns why not."""
    base = unwrap(model)
    if uses_trees(base):
        return None
    config = base.config.get_text_config()
    original = config._attn_implementation
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := layer_types - {"full_attention", "sliding_attention"}:
        return f"it has {sorted(others)} layers"
    microbatch = probe(model, device, vision)
    as_trees = tree_inputs(microbatch)
    forest = as_trees.arguments["token_forest"]
    use_attention(base, "eager")  # the reference: SDPA leaves out soft caps
    expected = in_place_of_head(model, padded_inputs(microbatch), lambda _, hidden: hidden)
    try:
        use_attention(base, TREE_ATTENTION)
        states = in_place_of_head(model, as_trees, lambda _, hidden: hidden)
    except Exception as error:  # whatever the model cannot take, padded rows remain right
        reason = f"{type(error).__name__}: {error}"
    else:
        slides = getattr(config, "sliding_window", None) and (not layer_types or "sliding_attention" in layer_types)
        if len(forest.windows_used) != config.num_hidden_layers:
            reason = "not every layer uses Transformers' attention interface"
        elif slides and not any(forest.windows_used):
            reason = "its sliding window is applied only through a mask"
        elif not _agree(states, expected, expected.dtype):
            reason = "its output changed when prefixes were shared"
        else:
            return None
    use_attention(base, original)
    return reason


def probe(model: nn.Module, device: torch.device, vision: Vision | None = None) -> MicroBatch:
    """Two small trees, so that a token which sees a sibling or another tree gives itself away."""
    vocabulary = unwrap(model).get_input_embeddings().num_embeddings
    tokens = torch.randint(vocabulary, (6, 6), generator=torch.Generator().manual_seed(0))
    first, second, *answers = (tokens.masked_fill(tokens == vision.token_id, 0) if vision else tokens).tolist()
    samples = [
        Sample([Completion(prompt, answer, [0.0] * len(answer), "length", 0)], 0.0)
        for prompt, answer in zip((first, first, second, second), answers, strict=True)
    ]
    if vision:  # which may have positions or a mask of their own
        samples.append(Sample([replace(vision.blank(), token_ids=first, logprobs=[0.0] * len(first))], 0.0))
    (microbatch,) = pack(samples, Sampling(1), loss_weight=0.0, max_tokens=1 << 20)
    microbatch.vision = vision.arguments(microbatch.images) if vision else {}
    return microbatch.to(device)


def _agree(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    exact = dtype == torch.float32 and torch.get_float32_matmul_precision() == "highest"
    return bool((actual - expected).float().norm() <= (1e-3 if exact else 0.1) * expected.float().norm() + 1e-4)
