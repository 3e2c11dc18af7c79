"""Many clients call the endpoint without pause while a run trains: is any request lost, and how much time is added?

The time added is a client's wait, less the time that its request spent with the engines, asleep or awake.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import re
import socket
import tempfile
import time
from collections import Counter
from itertools import count
from unittest import mock

import numpy as np

KEY, GROUP = "benchmark", 4


async def post(connection, path, body):
    """Bare HTTP, since the time that a client library takes over a burst of replies is not the endpoint's."""
    (reader, writer), content = connection, json.dumps(body)
    headers = f"Host: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(content)}"
    writer.write(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{content}".encode())
    head = await reader.readuntil(b"\r\n\r\n")
    reply = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
    if not head.startswith(b"HTTP/1.1 200"):
        raise ConnectionError(reply)
    return json.loads(reply)


async def call_until(stop, port, clients):
    """Returns each request's question, status and seconds. Every call is rewarded, and a few groups are committed."""
    records, numbers, rewarded = [], count(), Counter()

    async def client(generator):
        connection = await asyncio.open_connection("127.0.0.1", port)
        while not stop.is_set():
            number = next(numbers)
            question, task = f"Write about the number {number}.", number // GROUP
            body = {"messages": [{"role": "user", "content": question}], "max_tokens": generator.randint(1, 32)}
            try:
                began = time.perf_counter()
                reply = await post(connection, "/v1/chat/completions", body)
                records.append((question, 200, time.perf_counter() - began))
                feedback = {"reward": generator.random(), "msg_ids": [reply["id"]], "task_id": task}
                await post(connection, "/feedback", feedback)
                rewarded[task] += 1
                if rewarded[task] == GROUP and task % max(1, clients // GROUP) == 0:
                    await post(connection, "/commit", {"task_ids": [task]})
            except (OSError, EOFError) as error:
                if not stop.is_set():  # those that wait when the run ends get 503
                    records.append((question, repr(error), 0.0))

    await asyncio.gather(*(client(random.Random(seed)) for seed in range(clients)))
    return records


def run_clients(start, stop, port, clients, results):
    start.wait()
    results.put(asyncio.run(call_until(stop, port, clients)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--syncs", type=int, default=10)
    options = parser.parse_args()

    import lightning as L

    from lightning_rollout import Endpoint, PolicyModule, RolloutCallback, RolloutDataModule
    from lightning_rollout.cli.run import fastest_precision
    from lightning_rollout.engines.pool import Pool

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("spawn")
    start, stop, results, with_engines = context.Event(), context.Event(), context.Queue(), []
    arguments = (start, stop, port, options.clients, results)
    context.Process(target=run_clients, args=arguments, daemon=True).start()

    async def timed(pool, request, *args, **kwargs):
        began = time.perf_counter()
        completion = await generate(pool, request, *args, **kwargs)
        with_engines.append((completion, time.perf_counter() - began))
        return completion

    async def resume(pool, *args):
        start.set()
        await original_resume(pool, *args)

    class StopClients(L.Callback):
        def on_train_end(self, *_):
            stop.set()

    generate, original_resume, module = Pool.generate, Pool.resume, PolicyModule(options.model)
    data = RolloutDataModule(Endpoint(port=port, api_key=KEY), prompts_per_step=1)
    rollout = RolloutCallback(max_completion_length=32, max_context_length=128, engine=options.engine)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "devices": 1}
    with tempfile.TemporaryDirectory() as folder, mock.patch.multiple(Pool, generate=timed, resume=resume):
        settings = {"max_steps": options.syncs + 1, "precision": fastest_precision("auto"), "default_root_dir": folder}
        L.Trainer(callbacks=[rollout, StopClients()], **settings, **quiet).fit(module, datamodule=data)
    records = results.get()
    seconds = {
        module.tokenizer.decode(one.prompt_ids).partition("user\n")[2].partition(".")[0] + ".": spent
        for one, spent in with_engines
    }
    added = [1000 * (waited - seconds[question]) for question, status, waited in records if status == 200]
    versions = {version for one, _ in with_engines for version in one.token_versions.tolist()}
    print(f"{options.clients} clients, {len(records)} requests, {len(records) - len(added)} lost")
    print(
        f"{len(versions)} weight versions, and {sum(bool(one.resumed) for one, _ in with_engines)} calls spanned a sync"
    )
    print("Added, in ms: median {:.1f}, 90% {:.1f}, 99% {:.1f}".format(*np.percentile(added, [50, 90, 99])))


if __name__ == "__main__":
    main()
