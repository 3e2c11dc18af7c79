"""Writes a model, split or not, as a folder that Transformers and vLLM load."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from lightning_rollout.errors import InputError
from lightning_rollout.patches.peft import is_adapter_weight
from lightning_rollout.patches.torch import WRAPPED_AS
from lightning_rollout.patches.transformers import model_from_config
from lightning_rollout.weights.architecture import architecture
from lightning_rollout.weights.export import Export, peel, unwrap
from lightning_rollout.weights.filling import Buckets, assemble
from lightning_rollout.weights.shards import Shard

_BUFFER_BYTES = 128 << 20
_WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
ADAPTER_FOLDER = "adapter"


def save_model(model: nn.Module, folder: Path, device: torch.device, writes: bool, merge: bool) -> None:
    """All ranks call it, and the one that `writes` does. `device` is where they can gather."""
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
        state = _gathered(shards, export.layout.group, device, folder if writes else None)
        if writes:
            with _replacing(folder / ADAPTER_FOLDER if merge else folder) as scratch:
                peel(model).save_pretrained(scratch, state_dict=state, save_embedding_layers=False)
    if whole:
        dtype = max((parameter.dtype for parameter in model.parameters()), key=lambda dtype: dtype.itemsize)
        state = _gathered(export.weights(dtype), export.layout.group, device, folder if writes else None)
        if writes:
            with _replacing(folder) as scratch:
                _skeleton(model, dtype).save_pretrained(scratch, state_dict=state)
                # As it was read. `save_pretrained` would refuse a `temperature` without `do_sample`, which vLLM uses.
                unwrap(model).generation_config.to_json_file(scratch / GENERATION_CONFIG_NAME)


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


def write_weights(buckets: Buckets, folder: Path, also_as: dict[str, str]) -> None:
    """One file under the names that the model has in memory, for a running engine to read."""
    tensors = _on_disk(buckets, folder)
    copies = {second: tensors[name].clone() for name, second in also_as.items()}
    file = folder / "model.safetensors"
    save_file(tensors | copies, file)
    file.chmod(0o644)  # the folder decides who can read it


def _gathered(shards: Iterable[Shard], group: Any, device: torch.device, spill: Path | None) -> dict[str, Tensor]:
    """Without `spill`, it only helps to gather."""
    buckets = Buckets(torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device=device), shards, group)
    if spill is not None:
        return _on_disk(buckets, spill)
    for _ in buckets:
        pass
    return {}


def _on_disk(buckets: Buckets, folder: Path) -> dict[str, Tensor]:
    """Whole tensors in unnamed files, which the system can page out."""

    def mapped(_: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        with tempfile.NamedTemporaryFile(dir=folder) as file:
            # Claimed first, because a full disk under a mapping kills the process without a word.
            os.posix_fallocate(file.fileno(), 0, max(1, shape.numel() * dtype.itemsize))
            return torch.from_file(file.name, True, shape.numel(), dtype=dtype).view(shape)

    return dict(assemble(buckets, mapped))


def _skeleton(model: nn.Module, dtype: torch.dtype) -> Any:
    """The same model without wrappers or weights, which knows the names that its checkpoints use."""
    model_class, config = architecture(model, dtype)
    with torch.device("meta"):
        skeleton = model_from_config(model_class, config, dtype=dtype)
    skeleton.generation_config = GenerationConfig()
    return skeleton
