"""Splits validation rows off the training sets, by each prompt's digest, so that the rows' order does not matter."""

from collections import Counter
from dataclasses import replace

from lightning_rollout.data.keys import prompt_digest
from lightning_rollout.data.sources import Table
from lightning_rollout.errors import InputError

Tables = dict[str, Table]


def hold_out(tables: Tables, amount: float) -> tuple[Tables, Tables]:
    """Returns the training and the validation sets. `amount` is a number (an int) or a share of each set's rows.

    A prompt that one set holds out is held out of the others too.
    """
    digests = {name: _digests(table) for name, table in tables.items()}
    held = {one for own in digests.values() for one in _choose(Counter(own.values()), amount)}
    train = {}
    val = {}
    for name, table in tables.items():
        kept = {index: row for index, row in table.rows.items() if digests[name][index] not in held}
        if not (amount > 0 and kept):
            raise InputError(
                f"val={amount} must hold out some of the {len(table.rows)} rows of {table.name}, and not all. "
                f"They have {len(set(digests[name].values()))} different prompts, and equal ones stay together."
            )
        train[name] = replace(table, rows=kept)
        val[name] = replace(table, rows={index: row for index, row in table.rows.items() if index not in kept})
    return train, val


def _digests(table: Table) -> dict[int, bytes]:
    by_prompt = {index: prompt_digest(row, table.prompt_key) for index, row in table.rows.items()}
    if len(set(by_prompt.values())) > 1:
        return by_prompt
    # All rows have the same prompt, as an environment's may. The other columns then tell the tasks apart.
    return {index: prompt_digest(row, None) for index, row in table.rows.items()}


def _choose(rows: Counter[bytes], amount: float) -> list[bytes]:
    """The digests to hold out: the lowest, and at least one. `rows` counts the rows that have each."""
    ranked = sorted(rows)
    if not isinstance(amount, int):
        # Digests are uniform, so that share of them lies below that share of their range.
        below = [digest for digest in ranked if int.from_bytes(digest) < amount * 256 ** len(digest)]
        return below or ranked[:1]
    chosen = []
    taken = 0
    for one in ranked:
        if taken >= amount:
            break
        chosen.append(one)
        taken += rows[one]
    return chosen
