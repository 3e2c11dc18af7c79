"""An agent that knows only the OpenAI client."""

import openai

from lightning_rollout.workflows.calling import describe
from tests.support import agents

TOOLS = [describe(agents.add)]


def with_the_openai_client(row, base_url, api_key):
    messages = [{"role": "user", "content": row["prompt"]}]
    with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
        while True:
            message = client.chat.completions.create(model="gpt", messages=messages, tools=TOOLS).choices[0].message
            if not message.tool_calls:
                return len(messages) + len(message.content) / 100
            messages += [
                message,
                *({"role": "tool", "tool_call_id": one.id, "content": "3"} for one in message.tool_calls),
            ]
