"""The errors that a user can act on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class RolloutError(Exception):
    """The base of this package's errors. The message says what to do, so the command shows it without a traceback."""


class InputError(RolloutError, ValueError):
    """A setting, file, column, reward or model that cannot work."""


class ContextFullError(InputError):
    """A prompt fills the context, and leaves no room for a reply."""

    def __init__(self, size: str, limit: int) -> None:
        super().__init__(f"{size}, which leaves no room in the maximum context length of {limit} tokens.")


class EpisodeOver(Exception):
    """Raised by a workflow's `generate` when the episode has reached `max_turns` or `max_context_length`.

    A workflow need not catch it. The episode then gets the lowest reward that its group returned, and at most 0.
    Catch it to give a reward of your own.

    Example::

        async def retry_until_right(row, generate):
            messages = list(generate.opening)
            try:
                while True:
                    reply = await generate(messages)
                    if row["answer"] in reply["content"]:
                        return 1.0
                    messages += [reply, {"role": "user", "content": "That is wrong. Try again."}]
            except EpisodeOver:
                return -1.0
    """


class EngineError(RolloutError, RuntimeError):
    """The engine failed, or was used in the wrong state."""


class PassingError(EngineError):
    """A request failed, and may succeed if it is made again."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class EngineLostError(PassingError):
    """An engine is gone, and another can take its work."""


class RewardError(RolloutError, RuntimeError):
    """Most calls of a reward failed, or one returned something that is not a score."""


class StoreError(RolloutError, RuntimeError):
    """The endpoint's database failed."""


class WorkflowError(RolloutError, RuntimeError):
    """Most episodes of a workflow, or most calls of its tools, failed."""


class LogprobGapError(RolloutError, RuntimeError):
    """The engine and the trainer disagree so much that they cannot hold the same weights."""


class GradientError(RolloutError, RuntimeError):
    """Gradients are not finite."""


class DiskFullError(RolloutError, OSError):
    """A checkpoint, an export or a log found no room."""


def with_notes(error: BaseException) -> str:
    """The error's message followed by its notes, which may hold the end of an engine's log."""
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


@contextmanager
def naming_row(source: str, index: int) -> Iterator[None]:
    """Puts the data set and the row before the message of an `InputError` in the block. `index` counts from 0."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}, row {index + 1}: {error}") from error


def require_positive(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, int | float) and value > 0):
        raise InputError(f"`{name}` must be above 0 or None, not {value!r}.")


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < minimum:
        raise InputError(f"`{name}` must be a whole number of at least {minimum}, not {value!r}.")


def require_optional_count(name: str, value: object, minimum: int = 1) -> None:
    if value is not None:
        require_count(name, value, minimum)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, which names the closest of `known`. It is empty if none is close."""
    by_folded = {option.strip().casefold(): option for option in known}
    close = get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[close[0]]!r}?" if close else ""
