"""Many clients call the endpoint without pause while a run trains: is any request lost, and how much time is added?

The time added is a client's wait, less the time that its request spent with the engines, asleep or awake.
"""

import argparse
import asyncio
import multiprocessing
import random
import socket
import tempfile
import time
from itertools import count
from unittest import mock

import aiohttp
import numpy as np

KEY, GROUP = "benchmark", 4


async def call_until(stop, url, clients):
    """Returns each request's question, status and seconds. Every call is rewarded, and a few groups are committed."""
    records, numbers, rewarded = [], count(), {}
    headers, connector = {"Authorization": f"Bearer {KEY}"}, aiohttp.TCPConnector(limit=0)

    async def client(generator):
        while not stop.is_set():
            number = next(numbers)
            question = f"Write about the number {number}."
            body = {"messages": [{"role": "user", "content": question}], "max_tokens": generator.randint(1, 32)}
            began = time.perf_counter()
            try:
                async with session.post("/v1/chat/completions", json=body) as response:
                    reply = await response.json()
                if stop.is_set():
                    return
                records.append((question, response.status, time.perf_counter() - began))
                task = number // GROUP
                feedback = {"reward": generator.random(), "msg_ids": [reply["id"]], "task_id": task}
                await (await session.post("/feedback", json=feedback, raise_for_status=True)).read()
                rewarded[task] = rewarded.get(task, 0) + 1
                if rewarded[task] == GROUP and task % (clients // GROUP) == 0:
                    await (await session.post("/commit", json={"task_ids": [task]}, raise_for_status=True)).read()
            except (aiohttp.ClientError, KeyError) as error:
                if not stop.is_set():
                    records.append((question, repr(error), 0.0))

    async with aiohttp.ClientSession(
        url, headers=headers, connector=connector, timeout=aiohttp.ClientTimeout()
    ) as session:
        await asyncio.gather(*(client(random.Random(seed)) for seed in range(clients)))
    return records


def run_clients(start, stop, url, clients, results):
    start.wait()
    results.put(asyncio.run(call_until(stop, url, clients)))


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
    arguments = (start, stop, f"http://127.0.0.1:{port}", options.clients, results)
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
