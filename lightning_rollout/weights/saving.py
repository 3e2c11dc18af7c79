"""Writes a model, split or not, as a folder that Transformers and vLLM load."""

import copy
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import GENERATION_CONFIG_NAME

from lightning_rollout.errors import InputError
from lightning_rollout.patches.peft import is_adapter_weight
from lightning_rollout.patches.torch import WRAPPED_AS
from lightning_rollout.weights.architecture import architecture
from lightning_rollout.weights.export import Export, peel, unwrap
from lightning_rollout.weights.files import write_weights
from lightning_rollout.weights.filling import Buckets, drain
from lightning_rollout.weights.names import CheckpointNames
from lightning_rollout.weights.shards import Shard
from lightning_rollout.weights.source import find_source

_BUFFER_BYTES = 128 << 20
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_CPU = torch.device("cpu")
ADAPTER_FOLDER = "adapter"


def save_model(
    model: nn.Module,
    folder: Path,
    device: torch.device,
    writes: bool,
    merge: bool,
    *,
    end_ids: Sequence[int],
    read_with: Mapping[str, Any],
) -> None:
    """All ranks call it, and the one that `writes` does. `device` is where they can gather.

    `end_ids` are the tokens that end a reply, and `read_with` the arguments that `from_pretrained` had.
    """
    export = Export(model, device)
    adapted = hasattr(peel(model), "get_base_model")
    whole = merge or not adapted
    # Transformers applies an adapter that it finds beside full weights, which would then count twice.
    other = folder / ("adapter_config.json" if whole else "config.json")
    if other.exists():
        raise InputError(f"{folder} holds another kind of export ({other.name}). Use another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    if not writes and export.layout.group is None:
        return
    if adapted:
        shards = (
            export.layout.shard(_without_wrappers(name), one, one.dtype)
            for name, one in model.named_parameters(remove_duplicate=False)
            if is_adapter_weight(name) or name.endswith("bias")
        )
        state = dict(_gathered(shards, export.layout.group, device, writes))
        if writes:
            with _replacing(folder / ADAPTER_FOLDER if merge else folder) as scratch:
                peel(model).save_pretrained(scratch, state_dict=state, save_embedding_layers=False)
    if whole:
        dtype = max((parameter.dtype for parameter in model.parameters()), key=lambda dtype: dtype.itemsize)
        weights = _gathered(export.weights(dtype), export.layout.group, device, writes)
        if writes:
            with _replacing(folder) as scratch:
                _write_model(model, weights, dtype, read_with, scratch)
                _write_generation_config(unwrap(model).generation_config, end_ids, scratch)


def _write_model(
    model: nn.Module, weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype, read_with: Mapping[str, Any], to: Path
) -> None:
    model_class, config = architecture(model, dtype)
    source = find_source(unwrap(model), model_class, config, read_with)
    if source is None:
        write_weights(CheckpointNames(model_class, config).convert(weights), to)
    else:
        write_weights(chain(source.names.convert(weights), source.unloaded_weights()), to)
        config = source.config
    if model_class.is_remote_code():
        custom_object_save(model_class, to, config=config)
    config.save_pretrained(to)


def _write_generation_config(config: Any, end_ids: Sequence[int], to: Path) -> None:
    """A base model's lacks the token that ends a turn of the chat template, at which it has learnt to stop."""
    config = copy.deepcopy(config)
    named = [config.eos_token_id] if isinstance(config.eos_token_id, int) else list(config.eos_token_id or ())
    if lacking := [one for one in end_ids if one not in named]:
        config.eos_token_id = named + lacking
    # `save_pretrained` would refuse a `temperature` without `do_sample`, which vLLM uses.
    config.to_json_file(to / GENERATION_CONFIG_NAME)


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPED_AS)


@contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """Yields a place for files that enter the folder once all are whole. Earlier weights would be mistaken for them."""
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        yield Path(scratch)
        new = {file.relative_to(scratch) for file in Path(scratch).rglob("*") if file.is_file()}
        for name in new:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).replace(folder / name)
    for file in folder.iterdir():
        if _WEIGHT_FILE.fullmatch(file.name) and Path(file.name) not in new:
            file.unlink()


def _gathered(shards: Iterable[Shard], group: Any, device: torch.device, writes: bool) -> Iterable[tuple[str, Tensor]]:
    """For the rank that writes, each weight on the host as it is asked for. The others only help to gather."""
    buckets = Buckets(torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device=device), shards, group)
    if writes:
        return buckets.whole_weights(_CPU)
    drain(buckets)
    return ()
