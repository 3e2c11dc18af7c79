"""The trainer's end of a sync, for a process that does nothing else."""

import pickle

from lightning_rollout.weights.staging import WeightSender

senders = {}  # by address


def connect(address, device):
    senders[address] = WeightSender(address, device, 1 << 20)


def send(address, shards, device):
    senders[address].send(shard._replace(values=shard.values.to(device)) for shard in pickle.loads(shards))
