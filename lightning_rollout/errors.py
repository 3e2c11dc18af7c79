"""The errors that a user can act on."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A setting, file, column, reward or model that cannot work."""


class ContextFullError(InputError):
    def __init__(self, size: str, limit: int) -> None:
        super().__init__(f"{size}, which leaves no room in the maximum context length of {limit} tokens.")


class EpisodeOver(Exception):
    """What `generate` raises when its episode has used up its turns or its context."""


class EngineError(RuntimeError):
    """The engine failed, or was used in the wrong state."""


class PassingError(EngineError):
    """A request failed, and may succeed if it is made again."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class EngineLostError(PassingError):
    """One of several engines is gone, and the others can take its work."""


class RewardError(RuntimeError):
    """A reward function raised, or returned something that is not a score."""


class StoreError(RuntimeError):
    """The endpoint's database failed."""


class WorkflowError(RuntimeError):
    """Most episodes of a workflow raised or ran out of time."""


class LogprobGapError(RuntimeError):
    """The engine and the trainer disagree so much that they cannot hold the same weights."""


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < minimum:
        raise InputError(f"`{name}` must be a whole number of at least {minimum}, not {value!r}.")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    by_folded = {option.strip().casefold(): option for option in known}
    close = get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[close[0]]!r}?" if close else ""
