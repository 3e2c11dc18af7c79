"""NCCL has no stub, and gloo takes CUDA tensors."""

import functools


def use_gloo_for_nccl(distributed):
    init_process_group, new_group = distributed.init_process_group, distributed.new_group

    @functools.wraps(init_process_group)
    def init_over_gloo(backend=None, *args, device_id=None, **kwargs):
        return init_process_group("gloo", *args, **kwargs)

    @functools.wraps(new_group)
    def new_group_over_gloo(*args, backend=None, pg_options=None, **kwargs):
        return new_group(*args, backend="gloo", **kwargs)

    distributed.init_process_group = init_over_gloo
    distributed.new_group = new_group_over_gloo


def treat_gloo_as_nccl(deepspeed_comm):
    """DeepSpeed would copy gloo's tensors to the host and back, and so overwrite a result that is part of its input."""
    deepspeed_comm._needs_cpu_staging = lambda *_: False
