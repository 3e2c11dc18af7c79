"""The weight transport beside one plain copy, by model size: `python -m benchmarks.transport`."""

import argparse
import multiprocessing
from contextlib import closing, suppress

import torch

from lightning_rollout.weights.shards import Shard
from lightning_rollout.weights.staging import WeightReceiver, WeightSender
from tests.gpu.transport import seconds

TENSOR = 8 << 20  # elements, about a small model's largest


def receive(count: int, device: torch.device, pipe) -> None:
    live, receiver = torch.zeros(count, TENSOR, dtype=torch.bfloat16, device=device), WeightReceiver(device)
    pipe.send(receiver.address)
    receiver.accept()
    with suppress(EOFError):
        while True:
            list(receiver.receive(lambda name, *_: live[int(name)]))


def measure(billions: float, device: torch.device) -> None:
    count, context = round(billions * 1e9 / TENSOR), multiprocessing.get_context("spawn")
    weights = torch.ones(count, TENSOR, dtype=torch.bfloat16, device=device)
    target = weights.clone()
    copy = seconds(lambda: target.copy_(weights), device)
    target.untyped_storage().resize_(0)
    ours, theirs = context.Pipe()
    (child := context.Process(target=receive, args=(count, device, theirs), daemon=True)).start()
    with closing(WeightSender(ours.recv(), device, min(128 << 20, weights.nbytes))) as sender:
        sync = seconds(
            lambda: sender.send(Shard.whole(str(at), one, one.dtype) for at, one in enumerate(weights)), device
        )
    child.join()
    print(f"{billions}B: sync {1000 * sync:.0f} ms, copy {1000 * copy:.0f} ms, {sync / copy:.1f} times", flush=True)


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--billions", type=float, nargs="+", default=[8] if on_gpu else [0.1, 0.5, 3])
    for size in parser.parse_args().billions:
        measure(size, torch.device("cuda:0" if on_gpu else "cpu"))
