"""The environment in which a process, and all that it starts, finds the stub's cards."""

import os
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from tests.stub_gpu.build import BUILD, build

HERE = Path(__file__).parent
CARD_MIB = {80: 81079, 24: 22502}  # what CUDA reports of an H100, and of an A10G


@dataclass(frozen=True)
class Machine:
    mode: str = "compute"
    cards: int = 1
    gib: int = 80

    @contextmanager
    def environment(self):
        build()
        cache = BUILD / f"cache-{self.mode}"
        with tempfile.NamedTemporaryFile(prefix="stub-gpu-") as state:
            own = {
                "STUB_GPU_STATE": state.name,
                "STUB_GPU_BUILD": BUILD,
                "STUB_GPU_COMPUTE": int(self.mode == "compute"),
                "STUB_GPU_CARDS": self.cards,
                "STUB_GPU_MIB": CARD_MIB[self.gib],
                "LD_PRELOAD": BUILD / "libcuda.so.1",
                "LD_LIBRARY_PATH": BUILD,
                "TRITON_LIBCUDA_PATH": BUILD,
                "TRITON_INTERPRET": int(self.mode == "compute"),
                "PYTHONPATH": os.pathsep.join([str(HERE / "site"), str(HERE.parents[1])]),
                "PYTHONFAULTHANDLER": 1,
                "OMP_NUM_THREADS": 1,
                "TORCHINDUCTOR_COMPILE_THREADS": 1,
                # What is compiled or tuned here must never be found by a run on a card.
                "TORCHINDUCTOR_CACHE_DIR": cache / "inductor",
                "TRITON_CACHE_DIR": cache / "triton",
                "TORCH_EXTENSIONS_DIR": cache / "extensions",
                "XDG_CACHE_HOME": cache / "xdg",
                "VLLM_CACHE_ROOT": cache / "vllm",
                "VLLM_CONFIG_ROOT": cache / "config",
                "FLASHINFER_WORKSPACE_BASE": cache,
                "HF_HOME": HF_HOME,
                # As on a cluster without a network.
                "HF_HUB_OFFLINE": 1,
                "FLASHINFER_NO_DOWNLOAD": 1,
            }
            inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
            yield inherited | {name: str(value) for name, value in own.items()}
