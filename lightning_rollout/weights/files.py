"""Writes a stream of weights as a checkpoint's safetensors files, and holds only one file's worth at a time."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

FILE_BYTES = 2 << 30  # a larger tensor has a file to itself


def write_weights(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """The tensors must be on the host, and stay unchanged."""
    parts: dict[Path, list[str]] = {}
    total_bytes = 0
    for tensors in _by_file(weights):
        part = folder / f"part-{len(parts)}"
        save_file(tensors, part, metadata={"format": "pt"})
        parts[part] = list(tensors)
        total_bytes += sum(tensor.nbytes for tensor in tensors.values())
    if len(parts) == 1:
        part.rename(folder / SAFE_WEIGHTS_NAME)
        return
    file_of: dict[str, str] = {}
    for number, (part, keys) in enumerate(parts.items(), 1):
        file = part.rename(folder / f"model-{number:05}-of-{len(parts):05}.safetensors")
        file_of |= dict.fromkeys(keys, file.name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": file_of}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))


def _by_file(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """It empties each dict before it fills the next."""
    tensors: dict[str, Tensor] = {}
    held_bytes = 0
    for key, weight in weights:
        if tensors and held_bytes + weight.nbytes > FILE_BYTES:
            yield tensors
            tensors.clear()
            held_bytes = 0
        tensors[key] = weight.contiguous()
        held_bytes += weight.nbytes
    yield tensors
