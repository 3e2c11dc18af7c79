"""A hundred steps at 1e-6, each on the gradient of a real pass. The GPU checks share it."""

import torch
from torch.nn.utils import parameters_to_vector

from lightning_rollout.strategies.compact_adamw import full_weight
from tests import tiny


def movement(make_optimizer, dtype, device=tiny.CPU):
    """What the steps add to the weights: with any remainders, and as the model holds them."""
    model = tiny.make_model().bfloat16().to(device, dtype)
    start = parameters_to_vector(model.parameters()).detach().float()
    optimizer = make_optimizer(list(model.parameters()), lr=1e-6, weight_decay=0.1)
    generator = torch.Generator().manual_seed(0)
    for _ in range(100):
        ids = torch.randint(tiny.VOCABULARY // 2, (1, 16), generator=generator).to(device)
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    held = [parameter.detach() for parameter in model.parameters()]
    remainders = [optimizer.state[parameter].get("remainder") for parameter in model.parameters()]
    full = parameters_to_vector(map(full_weight, held, remainders))
    return full - start, parameters_to_vector(held).bfloat16().float() - start
