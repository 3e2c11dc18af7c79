"""Tells the user which rows are too long to train on."""

import warnings

from lightning_rollout.errors import InputError

_MOST_NAMED = 10


def report_too_long(lengths: dict[int, int], total: int, what: str, limit: float, settings: str) -> None:
    """Warns that those rows are left out, or raises if none of the `total` is left.

    Args:
        lengths: In tokens, by the index of each row that is over `limit`.
        settings: Those that decide the limit, beside the model's context.
    """
    if not lengths:
        return
    rows = [f"row {index + 1} ({length})" for index, length in lengths.items()]
    message = (
        f"{len(rows)} of {total} {what} are over {limit} tokens, the most that {settings} and the context allow: "
        + ", ".join(rows[:_MOST_NAMED])
    )
    message += " and more." if len(rows) > _MOST_NAMED else "."
    if len(rows) == total:
        raise InputError(message)
    warnings.warn(f"{message} They are left out.", stacklevel=1)
