"""Keeps keys and passwords out of what is logged and saved."""

import re
from collections.abc import Mapping, MutableMapping
from typing import Any

_NAME = r"(?:\w*(?:api_?key|secret|password)|(?:hf_|\w*auth_|access_)?token|(?:\w*access_|secret_)?key|authorization)"
_IS_SECRET = re.compile(_NAME, re.IGNORECASE)
# In each branch, the one group is the secret.
_IN_TEXT = re.compile(
    rf"""\b{_NAME}\s*[=:]\s*(?:'([^']+)'|"([^"]+)"|([^\s,&'"{{}}\[\]]+))|://[^/@:\s]*:([^/@\s]+)(?=@)""", re.IGNORECASE
)
_PASSWORD_IN_URL = re.compile(r"(://[^/@:\s]*:)[^/@\s]+(?=@)")
_VARIABLE = "ROLLOUT_SECRET_"


def is_secret(name: Any) -> bool:
    return bool(_IS_SECRET.fullmatch(str(name)))


def without_secrets(value: Any) -> Any:
    """A copy of plain data with "***" for keys and passwords. A config's `${...}` reference stays as it is."""
    if isinstance(value, Mapping):
        return {name: "***" if _holds_secret(name, one) else without_secrets(one) for name, one in value.items()}
    if isinstance(value, list):
        return list(map(without_secrets, value))
    if isinstance(value, str) and "${" not in value:
        return _PASSWORD_IN_URL.sub(r"\1***", value)
    return value


def move_secrets(override: str, environment: MutableMapping[str, str]) -> str:
    """Moves the secrets in a command-line override into `environment`, and returns an override that refers to them.

    For example, `api_key=abc` becomes `api_key=${oc.env:ROLLOUT_SECRET_0}`.
    """

    def moved(match: re.Match[str]) -> str:
        group = match.lastindex or 0
        if override.startswith("${", match.start(group)) or match[group].lower() in ("null", "true", "false"):
            return match[0]
        moved_so_far = sum(name.startswith(_VARIABLE) for name in environment)
        variable = f"{_VARIABLE}{moved_so_far}"
        environment[variable] = match[group]
        before = override[match.start() : match.start(group)]
        after = override[match.end(group) : match.end()]
        return f"{before}${{oc.env:{variable}}}{after}"

    return _IN_TEXT.sub(moved, override)


def _holds_secret(name: Any, value: Any) -> bool:
    return is_secret(name) and isinstance(value, str) and not value.startswith("${")
