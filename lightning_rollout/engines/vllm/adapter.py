"""Gives vLLM a LoRA adapter from memory. Its public way reads a folder, so this goes to its adapter manager."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.utils import parse_fine_tuned_lora_name

from lightning_rollout.patches.vllm import adapter_manager

ADAPTER_ID = 1


def can_serve(worker_manager: Any, layers: Iterable[str]) -> bool:
    """vLLM would drop, in silence, the weights of a layer that it has not wrapped."""
    manager = adapter_manager(worker_manager)
    wrapped = {part for name in manager.modules for part in (name, *manager.packed_modules.get(name, ()))}
    return all(parse_fine_tuned_lora_name(f"{name}.lora_A.weight", _renames(manager))[0] in wrapped for name in layers)


def install(worker_manager: Any, tensors: dict[str, Tensor]) -> None:
    """The tensors are already scaled."""
    manager = adapter_manager(worker_manager)
    rank = worker_manager.lora_config.max_lora_rank
    adapter = LoRAModel.from_lora_tensors(
        ADAPTER_ID,
        tensors,
        PEFTHelper(r=rank, lora_alpha=rank, target_modules=[]),
        device=str(manager.device),
        dtype=worker_manager.lora_config.lora_dtype,
        weights_mapper=_renames(manager),
    )
    manager.remove_all_adapters()
    manager.add_adapter(adapter)
    manager.activate_adapter(ADAPTER_ID)


def _renames(manager: Any) -> Any:
    mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
    return None if mapper is None else mapper.get_rename_mapper()
