"""The workflow of one prompt and one answer."""

from collections.abc import Awaitable, Callable, Sequence

from lightning_rollout.chat.codec import Codec
from lightning_rollout.records import Completion, Episode, Prompt

Generate = Callable[[Sequence[int]], Awaitable[Completion]]


async def single_turn(prompt: Prompt, generate: Generate, codec: Codec) -> Episode:
    completion = await generate(prompt.token_ids)
    return Episode([completion], codec.decode(completion))
