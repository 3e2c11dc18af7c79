"""A run that trains through its endpoint, with the test as the outside agent."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import lightning as L
import openai

from lightning_rollout import Endpoint
from tests.runs import fit
from tests.support.agents import make_agent_module

KEY = "secret"
QUESTION = [{"role": "user", "content": "w1 w2"}]


class Outside:
    def __init__(self, url, key=KEY):
        self.client = openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=120)
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=url.removesuffix("/v1"), headers=headers, timeout=120)

    def chat(self, messages=QUESTION, **options):
        return self.client.chat.completions.create(model="any", messages=messages, **options)

    def feedback(self, ids, task="task", reward=1.0, run=0):
        return self.http.post("/feedback", json={"reward": reward, "msg_ids": ids, "task_id": task, "run_id": run})

    def reward_group(self, task, size=2):
        """Returns the replies' texts."""
        replies = [self.chat() for _ in range(size)]
        for run, reply in enumerate(replies):
            self.feedback([reply.id], task, reward=run, run=run).raise_for_status()
        return [reply.choices[0].message.content for reply in replies]

    def commit(self, **body):
        return self.http.post("/commit", json=body or None)

    def metrics(self):
        return self.http.get("/metrics").json()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def serve(engine, agent, steps=1, endpoint=None, module=None, callbacks=(), rollout=None, **options):
    """`agent(outside)` runs beside the Trainer, and must commit a group for each step."""
    endpoint, done = Endpoint(**{"port": 0, "api_key": KEY} | (endpoint or {})), threading.Event()

    class StayUntilDone(L.Callback):
        def on_train_end(self, *_):
            done.wait(30)

    def act():
        outside = Outside(wait_for(lambda: endpoint.url), endpoint.api_key or KEY)
        try:
            return agent(outside)
        except BaseException:
            for step in range(steps):  # so that the run ends, and the failure shows
                outside.reward_group(f"rescue {step}")
            outside.commit()
            raise
        finally:
            done.set()

    with ThreadPoolExecutor(1) as thread:
        acting = thread.submit(act)
        data = {"train": endpoint, "prompts_per_step": 1, "chat": None}
        rollout = {"reward_funcs": None} | (rollout or {})
        callbacks = [StayUntilDone(), *callbacks]
        run = fit(engine, module or make_agent_module(), data, rollout, callbacks, max_steps=steps, **options)
        run.result = acting.result()
    return run
