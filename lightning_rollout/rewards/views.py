"""An episode as each kind of reward reads it."""

from typing import Any

from lightning_rollout.chat.messages import THINKING, continued, text_of, with_observation
from lightning_rollout.records import Episode, Message, Messages, Prompt
from lightning_rollout.rewards.answers import whole_text


def trl_prompt(prompt: Prompt, episode: Episode) -> str | Messages:
    """The prompt as a TRL reward gets it: in the row's own form, with what an environment added."""
    if not prompt.content:
        return episode.prompt or []
    if isinstance(prompt.content, str):
        return prompt.content + text_of(episode.observation or "")
    return with_observation(prompt.content, episode.observation)


def trl_completion(prompt: Prompt, episode: Episode) -> str | Messages:
    """The completion as a TRL reward gets it: text after a text prompt, and otherwise messages."""
    if isinstance(prompt.content, str):
        return episode.text
    key = episode.trl_thinking_key or THINKING
    messages = _messages(episode) if episode.trl_thinking_key else _verbatim(episode, with_prefilled=False)
    # TRL matches results to calls by name. An outside agent's results have only an id.
    keeps_ids = any(message["role"] == "tool" and "name" not in message for message in messages)
    renamed = [{key if name == THINKING else name: one[name] for name in one} for one in messages]
    return renamed if keeps_ids else [_without_ids(message) for message in renamed]


def verl_response(episode: Episode) -> str:
    """The `solution_str` of a verl reward: all that followed the prompt, as text."""
    return episode.text if episode.response is None else episode.response


def verl_turns(episode: Episode) -> int:
    """verl's `num_turns`, which counts the prompt, each reply, and each observation between two replies."""
    return 2 * len(episode.turns)


def last_reply(episode: Episode) -> str:
    """The last reply, with its thinking in `<think>` tags even if the prompt opened it or other markers framed it."""
    return whole_text(_verbatim(episode, with_prefilled=True))


def conversation(prompt: Prompt, episode: Episode) -> tuple[str, str] | tuple[Messages, Messages]:
    """The prompt that the policy read, and all that followed it. Both are text if there was no chat."""
    read = episode.prompt or prompt.messages or prompt.content
    if isinstance(read, str):
        return read, episode.text
    if read and read[-1]["role"] == "assistant":
        first, *others = _verbatim(episode, with_prefilled=False)
        return read[:-1], [continued(read[-1], first), *others]
    return read, _verbatim(episode, with_prefilled=True)


def _messages(episode: Episode) -> Messages:
    return episode.messages or [{"role": "assistant", "content": episode.text}]


def _verbatim(episode: Episode, with_prefilled: bool) -> Messages:
    """The messages, with `<think>` blocks back in the content exactly as they were sampled.

    `with_prefilled` includes an opening tag that the prompt ended with.
    """
    messages = [dict(message) for message in _messages(episode)]
    for place, (prefilled, text) in episode.verbatim.items():
        messages[place].pop(THINKING, None)
        messages[place]["content"] = prefilled + text if with_prefilled else text
    return messages


def _without_ids(message: Message) -> Message:
    bare: dict[str, Any] = {key: value for key, value in message.items() if key != "tool_call_id"}
    if "tool_calls" in bare:
        bare["tool_calls"] = [{"type": "function", "function": call["function"]} for call in bare["tool_calls"]]
    return bare
