import hashlib
import multiprocessing
import statistics
import time
from contextlib import closing

import torch

from lightning_rollout.weights.shards import Shard
from lightning_rollout.weights.staging import WeightReceiver, WeightSender
from tests.gpu import MIB, ON_THE_STUB, require

SYNCS_TIMED = 5


def seconds(action, device):
    def once():
        began = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(SYNCS_TIMED))


def digests(tensors):
    return {name: hashlib.sha256(tensor.view(torch.uint8).cpu().numpy()).digest() for name, tensor in tensors.items()}


def receive_and_digest(device, pipe):
    def destination(name, shape, dtype):
        if name not in live:
            live[name] = torch.empty(shape, dtype=dtype, device=device)
        return live[name]

    live, receiver = {}, WeightReceiver(device)
    pipe.send(receiver.address)
    receiver.accept()
    for _ in range(SYNCS_TIMED + 1):
        list(receiver.receive(destination))
    pipe.send(digests(live))


def check_transfer(device):
    """Another process gets every bit, with tensors smaller and larger than a buffer."""
    buffer_bytes = (128 if device.type == "cuda" and not ON_THE_STUB else 4) * MIB
    sizes = [3, 1001, buffer_bytes + 7, *[buffer_bytes // 6 + 1] * 40]
    weights = {str(place): torch.randn(size, device=device, dtype=torch.bfloat16) for place, size in enumerate(sizes)}
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=receive_and_digest, args=(device, theirs), daemon=True)
    child.start()
    theirs.close()
    with closing(WeightSender(ours.recv(), device, buffer_bytes)) as sender:
        sync = seconds(lambda: sender.send(Shard.whole(name, one, one.dtype) for name, one in weights.items()), device)
        # New values, cast on the way and still being computed: a missing fence would send old ones.
        fresh = {name: torch.randn_like(one, dtype=torch.float32) for name, one in weights.items()}
        sender.send(Shard.whole(name, one, torch.bfloat16) for name, one in fresh.items())
        received = ours.recv()
        child.join()
    require(received == digests({name: one.bfloat16() for name, one in fresh.items()}), "the bits differ")
    require(not received.items() & digests(weights).items(), "the earlier weights would have passed too")
    source = torch.cat(list(weights.values()))
    target, gigabytes = source.clone(), source.nbytes / 1e9
    if ON_THE_STUB:
        return f"{gigabytes:.2f} GB bit for bit"
    copy = seconds(lambda: target.copy_(source), device)
    return f"{gigabytes:.2f} GB bit for bit; sync {gigabytes / sync:.1f} GB/s, plain copy {gigabytes / copy:.1f} GB/s"
