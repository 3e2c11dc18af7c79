"""Lets vLLM run with its own defaults, compiler and CUDA graphs, although no kernel computes."""

import torch
import triton.runtime.jit

TOKEN = 7  # the only one that is ever sampled


def skip_triton_kernels(topk_topp_triton):
    """vLLM's own would only be compiled, for minutes. Inductor launches its kernels another way."""
    triton.runtime.jit.JITFunction.run = lambda *_, **__: None
    topk_topp_triton.programs_per_sm_cuda = lambda *_: 1


def skip_adapter_lookup(lora_kernel_metadata):
    """It calls `unique`, which needs values."""
    lora_kernel_metadata.LoRAKernelMeta.prepare_tensors = lambda *_, **__: None


def sample_one_token(async_utils):
    output = async_utils.AsyncOutput
    begin, finish = output.__init__, output.get_output

    def begin_with_none_rejected(self, model_runner_output, sampler_output, *args, **kwargs):
        sampler_output.num_rejected.copy_(torch.zeros_like(sampler_output.num_rejected, device="cpu"))
        begin(self, model_runner_output, sampler_output, *args, **kwargs)

    def finish_with_one_token(self):
        self.sampled_token_ids[:] = TOKEN
        self.num_sampled_tokens_np[:] = 1
        return finish(self)

    output.__init__ = begin_with_none_rejected
    output.get_output = finish_with_one_token


def keep_every_image(idefics3):
    """It would take them all for padding."""
    model = idefics3.Idefics3Model
    encode = model.image_pixels_to_features
    model.image_pixels_to_features = lambda *args, **kwargs: encode(*args, **kwargs | {"remove_padding": False})
