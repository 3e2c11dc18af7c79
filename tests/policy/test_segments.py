"""Convolutions and scans over the layouts give each token what its own path would."""

import random

import pytest
import torch
from torch.nn.functional import conv1d, pad

from lightning_rollout.data.packing import Sample, pack
from lightning_rollout.policy.mixers import TreeMixing
from lightning_rollout.policy.packed_scan import PackedScan
from lightning_rollout.policy.segments import scan_layout
from lightning_rollout.records import Completion, Sampling
from tests.tiny import CPU


def depths_of(paths):
    samples = [Sample([Completion(path, [0], [0.0], "length", 0)], 0.0) for path in paths]
    (microbatch,) = pack(samples, Sampling(1), 1.0, 1 << 20)
    return microbatch.depths_on_host()


def random_depths(seed):
    """Each path leaves an earlier one somewhere, so that there are deep trees, short segments and long ones."""
    generator = random.Random(seed)
    paths = [[0]]
    for _ in range(generator.randint(0, 25)):
        earlier = generator.choice(paths)
        shared = generator.choice([0, 1, len(earlier) - 1, generator.randint(0, len(earlier))])
        paths.append(earlier[:shared] + generator.choices(range(3), k=generator.choice([1, 2, 40, 200])))
    return depths_of(paths)


def running_sums(rows, states):
    sums = rows[0].cumsum(dim=1)
    if states is not None:
        sums = sums + states[:, None]
    return sums, sums[:, -1]


def packed_running_sums(tensors, states, cu_seqlens, **_):
    rows = tensors[0].split(cu_seqlens.diff().tolist(), dim=1)
    results = [running_sums([row], None if states is None else states[[number]]) for number, row in enumerate(rows)]
    return torch.cat([sums for sums, _ in results], dim=1), torch.cat([last for _, last in results])


@pytest.mark.parametrize("seed", range(30))
def test_every_token_gets_just_its_ancestors(seed):
    depths = random_depths(seed)
    values = torch.randint(1, 1000, (1, len(depths), 1), generator=torch.Generator().manual_seed(seed)).double()
    weights = [1e9, 1e6, 1e3, 1.0]
    path, sums, convolved = [], [], []
    for depth, value in zip(depths, values.flatten().tolist(), strict=True):
        path[depth:] = [value]
        sums.append(sum(path))
        convolved.append(sum(weight * one for weight, one in zip(weights, [0, 0, 0, *path][-4:], strict=True)))
    mixing = TreeMixing(depths, CPU)
    kernel = torch.tensor([[weights]], dtype=torch.float64)
    assert mixing.scan(running_sums, [values]).flatten().tolist() == sums
    assert mixing.scan(PackedScan(packed_running_sums), [values]).flatten().tolist() == sums
    assert mixing.convolve(lambda row: conv1d(pad(row, (3, 0)), kernel), values.mT, 3).flatten().tolist() == convolved


def shapes_of_calls(paths):
    return [(len(call.parents), *set(call.lengths)) for call in scan_layout(depths_of(paths))[1]]


def test_there_is_one_call_for_each_depth_and_no_segment_for_a_few_shared_tokens():
    prompts = [[9] * 5 + [number] * 795 for number in range(4)]
    answers = [[number // 2] * 2 + [number] * 126 for number in range(8)]
    assert shapes_of_calls([prompt + answer for prompt in prompts for answer in answers]) == [(4, 800), (32, 128)]


def test_one_long_answer_does_not_pad_all_the_others():
    answers = [[0] * 4000] + [[number] * 100 for number in range(1, 8)]
    paths = [[9] * 300 + answer for answer in answers]
    assert shapes_of_calls(paths) == [(1, 300), (1, 4000), (7, 100)]
    _, packed = scan_layout(depths_of(paths), packed=True)
    assert [call.lengths for call in packed] == [[300], [4000] + [100] * 7]
