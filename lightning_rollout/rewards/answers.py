"""Where a row keeps its gold answer, and where a completion has its own."""

import json
from collections.abc import Collection, Mapping
from typing import Any

ANSWER_COLUMNS = ("ground_truth", "label", "reward_model", "solution")  # in verl's, TRL's and OpenRLHF's data sets


def answer_column(columns: Collection[str]) -> str | None:
    """The column of answers: "answer", or else the only one of `ANSWER_COLUMNS` that is there."""
    found = ["answer"] if "answer" in columns else [column for column in ANSWER_COLUMNS if column in columns]
    return found[0] if len(found) == 1 else None


def answer_of(row: Mapping[str, Any]) -> Any:
    """A row's gold answer, or None if it has no column for one."""
    column = answer_column(row)
    if column is None:
        return None
    value = row[column]
    if column == "reward_model" and isinstance(value, Mapping):
        return value.get("ground_truth")
    return value


def accepted_answers(answer: Any) -> list[str]:
    """The texts that count as the answer. There are none for an answer that is missing: None, NaN or blank."""
    answer = answer.tolist() if hasattr(answer, "tolist") else answer
    if isinstance(answer, list | tuple):
        return [text for one in answer for text in accepted_answers(one)]
    if answer is None or answer != answer:
        return []
    if isinstance(answer, float) and answer.is_integer():  # a column of whole numbers with a gap is stored as floats
        return [f"{answer:.0f}" if abs(answer) < 2**53 else str(answer), str(answer)]
    text = str(answer).strip()
    if text.startswith(('["', "['")):  # a list in a table's cell
        try:
            return [text, *accepted_answers(json.loads(text if text[1] == '"' else text.replace("'", '"')))]
        except ValueError:
            pass
    return [text] if text else []


def whole_text(completion: Any) -> str:
    """The last reply, with its thinking in `<think>` tags. `completion` is text or messages."""
    if isinstance(completion, str):
        return completion
    reply = completion[-1]
    thinking = reply.get("reasoning_content") or reply.get("thinking")
    content = str(reply.get("content") or "")
    return f"<think>\n{thinking}\n</think>\n\n{content}" if thinking else content


def final_text(completion: Any) -> str:
    """What follows the thinking in the last reply. It is empty if the thinking never ends."""
    return whole_text(completion).rpartition("</think>")[2].partition("<think>")[0].strip()
