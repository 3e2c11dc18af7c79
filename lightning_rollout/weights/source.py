"""The checkpoint that a model was read from, whose form and unloaded weights an export keeps."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from lightning_rollout.patches.transformers import names_in_memory
from lightning_rollout.weights.architecture import make_skeleton
from lightning_rollout.weights.names import CheckpointNames

_WHERE = ("revision", "cache_dir", "subfolder")
_PLAIN_TYPES = {"F64", "F32", "F16", "BF16"}
_LAST_PART = re.compile(r"\.(weight\..+|[^.]+)$")  # what follows a layer's name: `.qweight`, `.weight.absmax`


class Source:
    """`config` and `names` are for the export."""

    def __init__(self, folder: Path, model_class: Any, config: Any) -> None:
        self._folder = folder
        self._files = _files_by_key(folder)
        stored = _stored_config(folder)
        skeleton = make_skeleton(model_class, config)
        loaded, conversions = names_in_memory(skeleton, self._files)
        self.names = CheckpointNames(model_class, config, conversions)
        self.config = config
        self._unloaded = [key for key in self._files if key not in loaded]
        if "quantization_config" in stored:
            self._unloaded = self._without_quantised(skeleton, loaded)
        elif self._unloaded and not _fills(loaded, skeleton):  # then these may be its weights under other names
            _warn_of_loss(f"the names in {folder} are not the model's")
            self._unloaded = []
        if stored.get("model_type") != config.model_type == stored.get("text_config", {}).get("model_type"):
            self.config = self._around(config)
            self.names.keys |= {name: key for key, name in loaded.items() if name in self.names.keys}

    def unloaded_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Such as a draft head, or the vision tower of a model that was loaded as text alone."""
        for key in self._unloaded:
            with safe_open(self._files[key], "pt") as file:
                yield key, file.get_tensor(key)

    def _around(self, text_config: Any) -> Any:
        """The config of the whole, of which the model is the text part."""
        whole = AutoConfig.from_pretrained(self._folder)
        whole.text_config = text_config
        whole.dtype = text_config.dtype
        whole.tie_word_embeddings = text_config.tie_word_embeddings
        vars(whole).pop("quantization_config", None)
        return whole

    def _without_quantised(self, skeleton: Any, loaded: dict[str, str]) -> list[str]:
        """The export is not quantised, so it can hold neither the loaded layers' scales nor other layers' codes."""
        weight_beside = {key: _LAST_PART.sub(".weight", key) for key in self._unloaded}
        in_the_model, _ = names_in_memory(skeleton, weight_beside.values())
        taken = in_the_model.keys() | {_LAST_PART.sub(".weight", key) for key in loaded}
        others = [key for key in self._unloaded if weight_beside[key] not in taken]
        if all(self._is_plain(key) for key in others):
            return others
        _warn_of_loss(f"{self._folder} holds them quantised")
        return []

    def _is_plain(self, key: str) -> bool:
        with safe_open(self._files[key], "pt") as file:
            return file.get_slice(key).get_dtype() in _PLAIN_TYPES


def find_source(model: Any, model_class: Any, config: Any, read_with: Mapping[str, Any]) -> Source | None:
    """In its folder or the hub's cache. None for a model that was not read from one, or has other layers by now."""
    if not model.name_or_path:
        return None
    where = {name: read_with[name] for name in _WHERE if name in read_with}
    try:
        folder = Path(str(cached_file(model.name_or_path, CONFIG_NAME, local_files_only=True, **where))).parent
        stored = _stored_config(folder)
        layers = (stored.get("text_config") or stored).get("num_hidden_layers")
        if layers not in (None, getattr(config.get_text_config(), "num_hidden_layers", None)):
            return None
        return Source(folder, model_class, config)
    except OSError:
        _warn_of_loss(f"the safetensors files of {model.name_or_path!r} are not on this machine")
        return None


def _fills(loaded: dict[str, str], skeleton: Any) -> bool:
    """Whether each parameter is read from some key. A tied one needs only one."""
    weights = skeleton.state_dict(keep_vars=True)
    return {id(weights[name]) for name in loaded.values()} >= set(map(id, skeleton.parameters()))


def _stored_config(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / CONFIG_NAME).read_text()))


def _files_by_key(folder: Path) -> dict[str, Path]:
    files = [folder / SAFE_WEIGHTS_NAME]
    if not files[0].exists():
        index = json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_text())
        files = [folder / name for name in sorted(set(index["weight_map"].values()))]
    found: dict[str, Path] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            found |= dict.fromkeys(file.keys(), path)
    return found


def _warn_of_loss(reason: str) -> None:
    warnings.warn(
        f"The export lacks any weights of its source that the model did not load, such as a draft head: {reason}.",
        stacklevel=1,
    )
