"""A stand-in for an H100, on which CUDA code runs without a card. docs/gpu.md says what it can and cannot show.

A preloaded library answers CUDA's runtime and driver, cuBLAS and NVML, with the host's memory for the card's.

- In mode "compute", ATen's CUDA operators run their CPU kernels, and Triton's are interpreted. Any other kernel ends
  the process. The numbers are real, and the models must be tiny.
- In mode "count", kernels and large copies do nothing. Memory, launches, syncs and copies are counted, at real sizes.
"""

import os


def mode():
    """None on a real GPU or a CPU."""
    return {"1": "compute", "0": "count"}.get(os.environ.get("STUB_GPU_COMPUTE"))
