"""The token ids that a model would have to sample, to give a reply that is already written."""

from collections.abc import Sequence

from lightning_rollout.chat.codec import BREAK, encode_rendered
from lightning_rollout.chat.images import without_images
from lightning_rollout.chat.messages import continued, text_of, thinking_of
from lightning_rollout.chat.renderer import Renderer
from lightning_rollout.errors import InputError
from lightning_rollout.records import NO_ENGINE, Completion, Images, Message, Messages, Prompt, Schema


def text_turn(renderer: Renderer, prompt: Prompt, completion: str) -> Completion:
    """Plain text after a plain prompt. It ends with EOS."""
    whole = renderer.codec.encode_text(prompt.text + completion)
    ids = _ids_after(renderer, prompt.token_ids, whole, completion)
    if not ids or ids[-1] not in renderer.codec.eos_ids:
        ids.append(_eos_id(renderer))
    return _turn(renderer, prompt.token_ids, ids, images=None)


def chat_turns(renderer: Renderer, prompt: Messages, following: Messages, tools: Sequence[Schema]) -> list[Completion]:
    """One for each of the assistant's messages in `following`.

    Each is rendered as the chat's last, since a template may rewrite earlier replies, as by dropping their thinking.
    """
    turns = []
    chat = prompt
    for place, message in enumerate(following):
        before = chat
        chat = [*before, message]
        if message["role"] != "assistant":
            continue
        if before[-1]["role"] == "assistant":
            if place > 0:
                raise InputError("Two of the assistant's messages follow each other. Join them into one.")
            chat = [*before[:-1], continued(before[-1], message)]  # the prompt has begun the reply
        turns.append(_last_turn(renderer, before, chat, tools))
    return turns


def _last_turn(renderer: Renderer, before: Messages, chat: Messages, tools: Sequence[Schema]) -> Completion:
    codec = renderer.codec
    template = renderer.template
    before, files = without_images(before, bool(codec.vision))
    chat, all_files = without_images(chat, bool(codec.vision))
    if len(all_files) > len(files):
        raise InputError("An assistant's message holds an image, which a model cannot write.")
    prompt_text = template.render(before, tools)
    whole_text = template.render(chat, tools, finished=True)
    if _thinking(chat[-1]) not in whole_text.replace(BREAK, ""):
        raise InputError(f"{template.name} leaves out a reply's thinking, so it could not be trained on.")
    prompt_ids, whole_ids = encode_rendered(codec.tokenizer, [prompt_text, whole_text])
    if whole_text.startswith(prompt_text):
        ids = _ids_after(renderer, prompt_ids, whole_ids, whole_text.removeprefix(prompt_text))
    elif whole_text.startswith(template.render(before, tools, finished=True)):
        # The prompt opens the reply in a way that a finished one lacks, such as with a thinking tag.
        shared = _shared_length(prompt_ids, whole_ids)
        prompt_ids = prompt_ids[:shared]
        ids = whole_ids[shared:].tolist()
    else:
        raise InputError(f"{template.name} writes the messages before a reply differently once it has the reply.")
    expanded, images = codec.expand(prompt_ids, files)
    return _turn(renderer, expanded, _through_end_of_turn(renderer, ids, chat[-1]), images)


def _ids_after(renderer: Renderer, prompt_ids: Sequence[int], whole_ids: Sequence[int], text: str) -> list[int]:
    """As in the whole, unless a token of that spans the prompt's end. The prompt's own ids never change."""
    if list(whole_ids[: len(prompt_ids)]) == list(prompt_ids):
        return list(whole_ids[len(prompt_ids) :])
    return list(encode_rendered(renderer.codec.tokenizer, [text])[0])


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    return next((place for place in range(length) if first[place] != second[place]), length)


def _through_end_of_turn(renderer: Renderer, ids: list[int], reply: Message) -> list[int]:
    """Up to where an engine would stop. Some templates write that token only when the next message begins."""
    for place, token in enumerate(ids):
        if token in renderer.stop_ids:
            return ids[: place + 1]
    ends = renderer.template.traits.turn_ends  # a plain reply's first, and a tool call's last
    if not ends:
        return [*ids, _eos_id(renderer)]
    end = ends[-1] if reply.get("tool_calls") else ends[0]
    return [*ids, renderer.codec.tokenizer.convert_tokens_to_ids(end)]


def _thinking(reply: Message) -> str:
    inline, closer, _ = text_of(reply["content"]).partition("</think>")
    if closer and not thinking_of(reply):
        return inline.rpartition("<think>")[2].strip()
    return thinking_of(reply).strip()


def _eos_id(renderer: Renderer) -> int:
    codec = renderer.codec
    if not codec.eos_ids:
        raise InputError("Neither the tokenizer nor the model has an EOS token to end the completion with.")
    own = codec.tokenizer.eos_token_id
    return int(own if own in codec.eos_ids else codec.eos_ids[0])


def _turn(renderer: Renderer, prompt_ids: Sequence[int], ids: list[int], images: Images | None) -> Completion:
    if max(ids) >= renderer.codec.vocabulary_size:
        raise InputError("The completion has a token that the model lacks.")
    return Completion(prompt_ids, ids, logprobs=[], finish_reason="stop", version=0, engine=NO_ENGINE, images=images)
