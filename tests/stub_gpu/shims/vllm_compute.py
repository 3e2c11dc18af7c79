"""Steers vLLM to the kernels that can compute here: torch's and Triton's. Its worker and allocator stay as they are."""

import os

MOST_BATCHED_TOKENS = 1024  # vLLM profiles at this size


def choose_kernels(arg_utils):
    os.environ.update(VLLM_USE_DEEP_GEMM="0", VLLM_LORA_DISABLE_PDL="1")
    # Its workers' collectives then go through torch, and so over gloo.
    os.environ.update(VLLM_DISABLE_PYNCCL="1", VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_ALLREDUCE_USE_FLASHINFER="0")
    finish = arg_utils.EngineArgs.__post_init__

    def choose_and_finish(self):
        self.enforce_eager = True
        self.disable_custom_all_reduce = True
        self.enable_flashinfer_autotune = False
        self.attention_backend = arg_utils.AttentionBackendEnum.TRITON_ATTN
        self.compilation_config = {"custom_ops": ["none"]}
        self.ir_op_priority = {name: ["native"] for name in arg_utils.IrOpPriorityConfig.__dataclass_fields__}
        self.max_num_seqs = self.max_num_seqs or 16
        self.max_num_batched_tokens = self.max_num_batched_tokens or MOST_BATCHED_TOKENS
        finish(self)

    arg_utils.EngineArgs.__post_init__ = choose_and_finish


def use_stub_runtime(cuda_wrapper):
    """It would open the real runtime by its path."""
    load = cuda_wrapper.CudaRTLibrary.__init__
    cuda_wrapper.CudaRTLibrary.__init__ = lambda self, so_file=None: load(self, "libcuda.so.1")


def use_torch_embedding(vocab_parallel_embedding):
    """Under tensor parallelism it has a kernel of its own."""
    never = property(lambda _: False, lambda *_: None)
    vocab_parallel_embedding.VocabParallelEmbedding.use_fused_embedding = never


def use_torch_top_k(topk_topp_triton):
    """The Triton kernel asks for its own compiled form."""
    topk_topp_triton.is_supported = lambda *_: False


def skip_warm_up(warmup):
    """It is there to compile kernels, and takes a minute to interpret them."""
    warmup.warmup_kernels = lambda *_, **__: None
