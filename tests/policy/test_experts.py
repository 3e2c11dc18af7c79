import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import tiny
from tests.runs import fit, make_module


class GroupedProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        if operator is torch.ops.aten._grouped_mm.default:
            self.types |= {args[0].dtype, args[1].dtype}
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(("mixed", "dtype", "limit"), [(True, torch.bfloat16, 0.15), (False, torch.float32, 1e-5)])
def test_a_run_makes_experts_compute_in_the_type_of_autocast(mixed, dtype, limit):
    model, samples = tiny.make_model("qwen3_moe"), tiny.make_samples(longest=20)
    expected = tiny.padded_gradient(tiny.make_model("qwen3_moe"), samples)
    fit("transformers", make_module(model, learning_rate=0), max_steps=1)
    with GroupedProducts() as products, torch.autocast("cpu", torch.bfloat16, enabled=mixed, cache_enabled=False):
        gradient = tiny.packed_gradient(model, samples)
    assert products.types == {dtype}
    assert gradient.dtype == torch.float32 and tiny.relative_error(gradient, expected) < limit
