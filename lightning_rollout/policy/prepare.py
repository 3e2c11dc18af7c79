"""Readies a Hugging Face model for training, and tests on the model itself whether it can take token trees."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_rollout.chat.images import Vision
from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.errors import InputError
from lightning_rollout.patches.peft import cast_inputs_only_while
from lightning_rollout.patches.torch import compile_error, is_persistent
from lightning_rollout.patches.transformers import attention_implementation
from lightning_rollout.policy import image_layout, layer_inputs, leaks, mixers, router_loss, routing
from lightning_rollout.policy.attention import TREE_ATTENTION, TREE_ATTENTION_WITH_SINKS, use_attention
from lightning_rollout.policy.fusion import fuse_head
from lightning_rollout.policy.head import LogitTransform, head_logprobs
from lightning_rollout.policy.logprobs import (
    Inputs,
    in_place_of_head,
    model_inputs,
    padded_inputs,
    token_logprobs,
    tree_inputs,
    uses_trees,
)
from lightning_rollout.records import Chunking, Completion, MicroBatch, Sampling
from lightning_rollout.weights.export import unwrap

_RANDOM_IN_TRAINING = ("dropout", "layerdrop", "jitter_noise")
_EXACT = 1e-5
_WITHOUT_TREES = {TREE_ATTENTION: "sdpa", TREE_ATTENTION_WITH_SINKS: "eager"}
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
# Each is a name for several kinds of layer, so only the probe can tell whether trees serve.
_HYBRID_LAYERS = {"linear_attention", "conv", "hybrid", "mlp", "moe"}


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
    cast_inputs_only_while(model, _OutsideAutocast(device))


def fp32_buffers(model: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """Rotary frequencies and the like, to restore after a half-precision Trainer has rounded them.

    Persistent buffers are left out: those may have come from a checkpoint since.
    """
    return [
        (module, name, buffer.detach())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.dtype == torch.float32 and not is_persistent(module, name)
    ]


def restore_buffers(originals: list[tuple[nn.Module, str, Tensor]]) -> None:
    for module, name, original in originals:
        buffer = module.get_buffer(name)
        if buffer.dtype != original.dtype:
            buffer.data = original.to(buffer.device)


def ready_head(model: nn.Module, device: torch.device) -> None:
    """On a GPU it is fused: each of its elementwise steps would otherwise read and write all the logits."""
    fuse_head(model, device.type == "cuda")
    try:
        check_head(model, device)
    except compile_error() as error:  # such as for a missing C compiler
        warnings.warn(f"The output head runs unfused, since torch.compile failed: {error}", stacklevel=1)
        fuse_head(model, False)
        check_head(model, device)


@torch.no_grad()
def check_head(model: nn.Module, device: torch.device) -> None:
    """Our head must give the model's own logprobs."""
    arguments = {"input_ids": probe(model, device).input_ids[None]}
    transform = LogitTransform.of(unwrap(model).config)
    with torch.compiler.set_stance("force_eager"):  # a graph traced without hooks on the head would be used again
        logits = model(**arguments, use_cache=False).logits[0]
        is_understood = _transforms_logits_as(transform, model, arguments)
    expected = logits.float().log_softmax(dim=-1).max(dim=-1)
    actual = in_place_of_head(
        model,
        Inputs(arguments, torch.arange(len(logits), device=device)),
        lambda head, hidden: head_logprobs(hidden, head, expected.indices, transform, Sampling(1))[0],
    )
    if not (is_understood and _agree(actual, expected.values, _rounding(expected.values, logits.dtype))):
        raise InputError(
            f"{type(unwrap(model)).__name__} changes its logits after the output head in a way that is not supported."
        )


def _transforms_logits_as(transform: LogitTransform, model: nn.Module, arguments: dict[str, Any]) -> bool:
    """The head's output is replaced by fp32 values, so the comparison is as strict in any precision."""
    given: list[Tensor] = []

    def give(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        given.append(torch.linspace(-40, 40, output.shape[-1], device=output.device).repeat(*output.shape[:-1], 1))
        return given[0].clone()

    with unwrap(model).get_output_embeddings().register_forward_hook(give, prepend=True):
        logits = model(**arguments, use_cache=False).logits
    expected = given[0] * transform.scale
    if transform.softcap:
        expected = (expected / transform.softcap).tanh() * transform.softcap
    if logits.shape != expected.shape:
        return False
    return _agree(logits.float().log_softmax(dim=-1), expected.log_softmax(dim=-1), _EXACT * expected.norm())


@torch.no_grad()
def enable_routing_replay(model: nn.Module, device: torch.device) -> None:
    """Tests that every router then follows a routing that it would not have chosen."""
    routing.enable_replay(model)
    microbatch = probe(model, device)
    layers = routing.expert_layers(model)
    experts = min(module.num_experts for _, module in layers.values())
    with routing.recording(model) as choices:
        token_logprobs(model, microbatch)
        forced = (routing.stacked(choices)[:1] + 1) % experts
        microbatch.routed_experts = forced.expand(len(microbatch.input_ids), -1, -1)
        token_logprobs(model, microbatch)
    if not all((choices[depth] == forced[:, depth]).all() for depth in layers):
        raise InputError(f"The routers of {type(unwrap(model)).__name__} do not use top-k, so they cannot be replayed.")


@torch.no_grad()
def enable_router_loss(model: nn.Module, device: torch.device) -> None:
    """`token_logprobs` then leaves it on each micro-batch."""
    base = unwrap(model)
    routing.keep_uncompiled(base)  # a compiled layer would not call the hooks that record its router
    with router_loss.recording(base) as calls:
        token_logprobs(model, probe(model, device))
    scores = torch.cat([routed.scores.flatten(0, -2).float() for chunks in calls.values() for routed in chunks])
    are_probabilities = scores.min() >= 0 and (scores.sum(dim=1) - 1).abs().max() < 0.05
    router_loss.set_on(base, router_loss.RouterLoss(scores_are_logits=not are_probabilities))


@torch.no_grad()
def enable_trees(model: nn.Module, device: torch.device, vision: Vision | None = None) -> str | None:
    """Switches a model to tree attention, under which a prefix that several samples share is computed once.

    It first tests, on a few tokens, that the model then computes what it did before. A model that does not is left as
    it was, and `token_logprobs` runs it on padded rows. RolloutCallback calls this for you.

    Args:
        model: A Hugging Face causal model, with or without a LoRA adapter.
        device: Where the model is.
        vision: For a model that reads images, so that the test includes one.

    Returns:
        None if the model now takes trees, or else the reason why it cannot.

    Example::

        reason = enable_trees(model, torch.device("cpu"))
        if reason:
            print(f"Prefixes are not shared: {reason}.")
        logprobs = token_logprobs(model, microbatch)
    """
    base = unwrap(model)
    if uses_trees(base) and (vision is None or image_layout.layout_of(base)):
        return None
    config = base.config.get_text_config()
    original = attention_implementation(base)
    original = _WITHOUT_TREES.get(original, original)
    others = _layer_types(config) - _ATTENTION_LAYERS - _HYBRID_LAYERS
    if others:
        return f"it has {sorted(others)} layers"
    microbatch = probe(model, device, vision)
    use_attention(base, "eager")  # the reference: SDPA leaves out soft caps
    with layer_inputs.recording(model) as as_rows:
        expected = in_place_of_head(model, padded_inputs(microbatch), lambda _, hidden: hidden)
    try:
        use_attention(base, TREE_ATTENTION)
        mixers.connect(base)
        image_layout.set_layout(base, image_layout.ImageLayout(vision.token_id) if vision else None)
        reason = _why_trees_differ(model, microbatch, as_rows, expected)
    except NotImplementedError as error:
        reason = str(error) or "it uses an operation that is not implemented for trees"
    except Exception as error:  # whatever the model cannot take, padded rows remain right
        reason = f"on trees it fails with {type(error).__name__}: {error}"
    if reason:
        use_attention(base, original)
        mixers.disconnect(base)
        image_layout.set_layout(base, None)
    return reason


@torch.no_grad()
def why_not_in_chunks(model: nn.Module, device: torch.device, vision: Vision | None = None) -> str | None:
    """None if its layers compute the same when they take the trees a part at a time."""
    if not uses_trees(model):
        return "it runs on padded rows"
    whole = probe(model, device, vision)
    halved = replace(whole, chunking=Chunking(len(whole.input_ids) // 2 + 1))
    expected = in_place_of_head(model, model_inputs(model, whole), lambda _, hidden: hidden)
    try:
        actual = in_place_of_head(model, model_inputs(model, halved), lambda _, hidden: hidden)
    except Exception as error:  # whatever the model cannot take, whole sequences remain right
        return f"{type(error).__name__}: {error}"
    return None if _agree(actual, expected, _rounding(expected, expected.dtype)) else "its output changed in chunks"


def _layer_types(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())


def _why_trees_differ(
    model: nn.Module, microbatch: MicroBatch, as_rows: list[layer_inputs.LayerInputs], expected: Tensor
) -> str | None:
    """In half precision, rounding would hide wrong positions or masks in the output. So those are compared directly."""
    config = unwrap(model).config.get_text_config()
    inputs = tree_inputs(model, microbatch)
    forest = leaks.ForestOfLoneTokens()
    inputs.arguments["token_forest"] = forest
    with layer_inputs.recording(model, forest.windows_used) as as_trees:
        try:
            in_place_of_head(model, inputs, lambda _, hidden: hidden)
        except Exception:
            if as_trees and not as_trees[-1].has_trees:  # so that layer took our stand-in for a mask as a real one
                return "it does not pass keyword arguments, and so the trees, on to its layers"
            raise
    is_hybrid = bool(_layer_types(config) & _HYBRID_LAYERS or mixers.mixing_layers(unwrap(model)))
    all_attend = len(forest.windows_used) == len(as_rows)
    if not (uses_trees(model) and len(as_rows) == config.num_hidden_layers and (is_hybrid or all_attend)):
        return "not every layer uses Transformers' attention interface"
    if is_hybrid or forest.has_sinks:
        reason = leaks.why_tokens_leak(model, probe(model, microbatch.input_ids.device))
        if reason:
            return reason
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if getattr(config, "sliding_window", None) and "sliding_attention" in layer_types and not any(forest.windows_used):
        return "its sliding window is applied only through a mask"
    changed = _what_trees_change(unwrap(model), microbatch, as_rows, as_trees, forest.windows_used)
    if changed:
        return f"trees would change its {changed}"
    if forest.has_sinks:
        use_attention(unwrap(model), TREE_ATTENTION_WITH_SINKS)
    states = in_place_of_head(model, tree_inputs(model, microbatch), lambda _, hidden: hidden)
    if not _agree(states, expected, _rounding(expected, expected.dtype)):
        return "its output changed when prefixes were shared"
    return None


def _what_trees_change(
    base: nn.Module,
    microbatch: MicroBatch,
    as_rows: list[layer_inputs.LayerInputs],
    as_trees: list[layer_inputs.LayerInputs],
    windows: list[int | None],
) -> str | None:
    """Leaves the model with the kind of sight within images that gives its own masks, if there is one."""
    found = image_layout.layout_of(base)
    layouts = [found._replace(both_ways=layers) for layers in image_layout.BothWays] if found else [None]
    for layout in layouts:
        image_layout.set_layout(base, layout)
        blocks = image_layout.image_blocks(layout, microbatch) if layout else None
        compared = layer_inputs.comparisons(microbatch, as_rows, as_trees, windows, blocks)
        differing = (one.what for one in compared if not _agree(one.actual, one.expected, one.tolerance, torch.inf))
        changed = next(differing, None)
        if changed != "mask":
            break
    return changed


def probe(model: nn.Module, device: torch.device, vision: Vision | None = None) -> MicroBatch:
    """Two small trees, so that a token which sees a sibling or another tree gives itself away."""
    vocabulary = unwrap(model).get_input_embeddings().num_embeddings
    tokens = torch.randint(vocabulary, (6, 6), generator=torch.Generator().manual_seed(0))
    if vision:
        tokens = tokens.masked_fill(tokens == vision.token_id, 0)
    first, second, *answers = tokens.tolist()
    samples = [
        Sample([Completion(prompt, answer, [0.0] * len(answer), "length", 0)], 0.0)
        for prompt, answer in zip((first, first, second, second), answers, strict=True)
    ]
    if vision:  # which may have positions or a mask of their own
        samples.append(Sample([replace(vision.blank(), token_ids=first, logprobs=[0.0] * len(first))], 0.0))
    (microbatch,) = pack(samples, Sampling(1), loss_weight=0.0, max_tokens=1 << 20)
    microbatch.vision = vision.arguments(microbatch.images) if vision else {}
    return microbatch.to(device)


def _rounding(expected: Tensor, dtype: torch.dtype) -> Tensor:
    """How far a whole pass in that type may be from another."""
    exact = dtype == torch.float32 and torch.get_float32_matmul_precision() == "highest"
    relative = 1e-3 if exact else 0.1
    return relative * expected.float().norm() + 1e-4


def _agree(actual: Tensor, expected: Tensor, tolerance: Tensor | float, order: float = 2) -> bool:
    return bool(torch.linalg.vector_norm((actual - expected).float(), order) <= tolerance)
