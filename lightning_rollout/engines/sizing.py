"""How much of a GPU vLLM takes, given the room there and the requests that it will have at once."""

from dataclasses import dataclass
from typing import Any

import torch

from lightning_rollout.engines.spec import ModelSpec
from lightning_rollout.errors import EngineError, InputError
from lightning_rollout.utils.layer_configs import layer_configs
from lightning_rollout.utils.memory import gibibytes

MOST_SEQUENCES = 1024
_FEWEST_SEQUENCES = 16
_MOST_WITH_RECURRENT_STATE = 256  # vLLM refuses to start unless its cache has a state for each
_BYTES_FOR_A_LOGIT = 16  # the sampler's copies
_WORKSPACE = 3 << 30  # CUDA graphs, and the activations of a batch of prompts
_MEASURED_WORKSPACE = 3 << 29  # about what vLLM finds for itself, with its own batch of prompts
_SMALL_BATCH = 1024  # tokens, on a card that is nearly full
_SMALL_WORKSPACE = 1 << 29  # for such a batch
_SMALLEST_CACHE = 256 << 20
_BLOCK = 16  # tokens
_LARGEST_BLOCK = 128  # that vLLM chooses for an attention kernel
_OWN_GRAPH_SETTINGS = {"enforce_eager", "compilation_config", "cudagraph_capture_sizes", "speculative_config"}
_OWN_CACHE_SETTINGS = {"gpu_memory_utilization", "num_gpu_blocks_override", "speculative_config"}
_OWN_SIZE_SETTINGS = {"kv_cache_dtype", "kv_cache_memory_bytes", "quantization", "cpu_offload_gb", "hf_overrides"}
_OWN_BATCH_SETTINGS = {"max_num_batched_tokens", "enable_chunked_prefill"}
_SAVINGS_IN_THE_CACHE = ("sliding_window", "attention_chunk_size", "kv_lora_rank", "num_kv_shared_layers")


@dataclass(frozen=True)
class Workload:
    """Of one engine. Sizes are for each of its devices."""

    sequences: int  # at once
    max_model_len: int
    weight_bytes: float
    token_bytes: float | None  # in the KV cache, if that holds nothing but keys and values
    vocabulary: int
    keeps_every_token: bool = False  # in every layer, so that a sequence takes no less than `token_bytes` says

    @classmethod
    def of(cls, spec: ModelSpec, sequences: int, weight_bytes: int, devices: int) -> "Workload":
        config = spec.config.get_text_config()
        savings = (getattr(layer, name, None) for layer in layer_configs(config) for name in _SAVINGS_IN_THE_CACHE)
        return cls(
            sequences=sequences,
            max_model_len=spec.max_model_len,
            weight_bytes=weight_bytes / devices,
            token_bytes=kv_token_bytes(spec.config, spec.dtype, devices),
            vocabulary=config.vocab_size,
            keeps_every_token=not any(savings),
        )


@dataclass(frozen=True)
class Room:
    """What an engine that shares its devices with the trainer must fit into, on each of them."""

    free_bytes: int
    reserved_bytes: int  # of those, what must stay free
    workload: Workload


def kv_token_bytes(config: Any, dtype: torch.dtype, devices: int = 1) -> float | None:
    """On each of an engine's devices. None for a model with other layers than attention."""
    config = config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ())
    recurrent = any(name.startswith(("mamba_", "conv_", "state_size")) for name in vars(config))
    if recurrent or kinds - {"full_attention", "sliding_attention"} or not hasattr(config, "num_attention_heads"):
        return None
    numbers = 0.0
    for layer in layer_configs(config):
        heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
        head_size = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
        numbers += 2 * max(1, heads / devices) * head_size
    return numbers * dtype.itemsize


def memory_share(free: int, total: int, reserved: int) -> float:
    """The share of a GPU that the engine can take at every wake, when the trainer will grow by `reserved` bytes."""
    margin = max(2 << 30, total // 16)  # the engine's CUDA context, one reloading layer and fragmentation
    if free <= reserved + margin:
        raise EngineError(
            f"The GPU has no room for vLLM: {gibibytes(free)} are free, and {gibibytes(reserved + margin)} are needed "
            "for optimizer state, staging buffers and a margin. Use the callback's `offload` or `peft_config`, "
            "or set `gpu_memory_utilization` yourself."
        )
    return min(0.9, (free - reserved - margin) / total)


def sized_arguments(workload: Workload, room: float, given: dict[str, Any]) -> dict[str, Any]:
    """vLLM's arguments for `room` bytes. None of them contradicts the `given` ones."""
    room -= workload.weight_bytes
    logit_bytes = _BYTES_FOR_A_LOGIT * workload.vocabulary
    sequences = given.get("max_num_seqs") or _sequences_that_fit(workload, room, given)
    arguments: dict[str, Any] = {"max_num_seqs": sequences}
    if not _OWN_GRAPH_SETTINGS & given.keys():
        # vLLM's own rule stops at 512, and a larger batch would launch every kernel by itself.
        arguments["max_cudagraph_capture_size"] = max(_rounded_up(sequences), min(2 * sequences, 512))
    if workload.token_bytes and not _OWN_CACHE_SETTINGS & given.keys():
        # A sequence more, since vLLM keeps a block for itself.
        tokens = (sequences + 1) * _rounded_up(workload.max_model_len)
        cache = max(_SMALLEST_CACHE, int(tokens * workload.token_bytes))
        if cache + _WORKSPACE + sequences * logit_bytes <= room:  # or vLLM measures what is left, and takes all of it
            arguments["kv_cache_memory_bytes"] = cache
    least = _least_cache(workload, given)
    if least and least + _MEASURED_WORKSPACE > room:  # vLLM might find no room for a sequence, so the margin gives way
        arguments["kv_cache_memory_bytes"] = int(max(least, room - _SMALL_WORKSPACE))
        arguments["worker_cls"] = "lightning_rollout.engines.vllm.frugal_worker.FrugalWorker"
        if not _OWN_BATCH_SETTINGS & given.keys():
            arguments["max_num_batched_tokens"] = max(_SMALL_BATCH, sequences)
    return arguments


def require_room_for_a_sequence(room: Room, given: dict[str, Any]) -> None:
    """It counts only what is sure to come."""
    workload = room.workload
    least = _least_cache(workload, given)
    free = room.free_bytes - room.reserved_bytes
    if least and workload.weight_bytes + least > free:
        raise InputError(
            f"vLLM needs {gibibytes(workload.weight_bytes)} for the weights and {gibibytes(least)} for a sequence of "
            f"{workload.max_model_len} tokens, and each GPU has {gibibytes(free)} for it. Any of these needs less: "
            "a lower `max_prompt_length`, `max_completion_length` or `max_context_length`; the engine's "
            "`kv_cache_dtype='fp8'` or `tensor_parallel_size`; the callback's `offload='all'`."
        )


def _least_cache(workload: Workload, given: dict[str, Any]) -> float | None:
    """For the longest sequence and vLLM's own block. None if it is not known, or is the user's to choose."""
    is_given = (_OWN_CACHE_SETTINGS | _OWN_SIZE_SETTINGS) & given.keys()
    if is_given or not (workload.token_bytes and workload.keeps_every_token):
        return None
    block = given.get("block_size") or _LARGEST_BLOCK
    return (workload.max_model_len + 2 * block) * workload.token_bytes


def _sequences_that_fit(workload: Workload, room: float, given: dict[str, Any]) -> int:
    """Their logits may take a quarter of the room."""
    most = MOST_SEQUENCES if workload.token_bytes else _MOST_WITH_RECURRENT_STATE
    with_logits = int(room / 4 / (_BYTES_FOR_A_LOGIT * workload.vocabulary)) // _BLOCK * _BLOCK
    fitting = min(_rounded_up(workload.sequences), most, with_logits)
    return min(max(_FEWEST_SEQUENCES, fitting), given.get("max_num_batched_tokens") or most)


def _rounded_up(count: int) -> int:
    return -(-count // _BLOCK) * _BLOCK
