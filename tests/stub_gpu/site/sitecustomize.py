"""Python imports this in every process on the stub. It applies each shim right after the module that it adapts."""

import importlib.util
import pkgutil
import sys

from tests.stub_gpu import mode

IN_BOTH_MODES = {"vllm.distributed.device_communicators.cuda_wrapper": "vllm_compute:use_stub_runtime"}
SHIMS = {
    "compute": {
        "torch": "aten:compute_on_cpu",
        "bitsandbytes.backends.cuda.ops": "blockwise:compute_on_cpu",
        "torch.distributed": "collectives:use_gloo_for_nccl",
        "bitsandbytes._ops": "bitsandbytes:use_torch_kernels",
        "deepspeed.comm.torch": "collectives:treat_gloo_as_nccl",
        "triton.runtime.interpreter": "interpreter:complete",
        "torch._inductor.choices": "inductor:use_large_tiles",
        "torch._inductor.runtime.triton_heuristics": "inductor:use_large_blocks",
        "vllm.engine.arg_utils": "vllm_compute:choose_kernels",
        "vllm.v1.sample.ops.topk_topp_triton": "vllm_compute:use_torch_top_k",
        "vllm.v1.worker.gpu.warmup": "vllm_compute:skip_warm_up",
        "vllm.model_executor.layers.vocab_parallel_embedding": "vllm_compute:use_torch_embedding",
        "vllm._custom_ops": "vllm_experts:stand_in",
    },
    "count": {
        "torch": "aten:leave_out_cudnn",
        "vllm.v1.sample.ops.topk_topp_triton": "vllm_count:skip_triton_kernels",
        "vllm.lora.ops.triton_ops.lora_kernel_metadata": "vllm_count:skip_adapter_lookup",
        "vllm.v1.worker.gpu.async_utils": "vllm_count:sample_one_token",
        "vllm.model_executor.models.idefics3": "vllm_count:keep_every_image",
    },
}


class AfterImport:
    def __init__(self, shims):
        self._shims = shims
        self._searching = set()

    def find_spec(self, name, path=None, target=None):
        if name not in self._shims or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_adapt(module):
                execute(module)
                pkgutil.resolve_name(f"tests.stub_gpu.shims.{self._shims[name]}")(module)

            spec.loader.exec_module = execute_and_adapt
        return spec


if mode() == "compute":  # memory is counted with the garbage collector's own settings
    importlib.import_module("tests.support.site.sitecustomize")
sys.meta_path.insert(0, AfterImport(IN_BOTH_MODES | SHIMS[mode()]))
