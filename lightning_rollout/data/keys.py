"""What makes two rows the same prompt, in any process and at any place in their file."""

import json
import re
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

_IMAGE_COLUMNS = ("image", "images")


def prompt_digest(row: Mapping[str, Any], prompt_key: str | None) -> bytes:
    """A digest of the row's prompt and images. Without a column of prompts, it is of the whole row."""
    if prompt_key is None:
        return digest({name: value for name, value in row.items() if value is not None})
    return digest([row[prompt_key], *(row.get(column) for column in _IMAGE_COLUMNS)])


def digest(value: Any) -> bytes:
    return blake2b(json.dumps(_canonical(value)).encode(), digest_size=8).digest()


def _canonical(value: Any) -> Any:
    """The value as JSON data that depends neither on the order of keys nor on addresses in memory."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return sorted(([str(key), _canonical(one)] for key, one in value.items()), key=lambda pair: pair[0])
    if isinstance(value, list | tuple):
        return list(map(_canonical, value))
    if isinstance(value, set | frozenset):
        return sorted(digest(one).hex() for one in value)
    if hasattr(value, "tolist"):
        return _canonical(value.tolist())
    if isinstance(value, bytes) or hasattr(value, "tobytes"):  # which a PIL image has
        return blake2b(value if isinstance(value, bytes) else value.tobytes()).hexdigest()
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
