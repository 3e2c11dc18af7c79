"""Checks that vLLM follows the trainer for every family of models: `python -m tests.family_sweep [family ...]`.

It compares logprobs, or on the stub GPU, where few of these models can generate, the weights' bits.
"""

import os
import sys
from functools import partial

# vLLM's CPU build is as far from Transformers on these when it reads the weights itself: by 0.43 and 0.11.
NOT_ON_A_CPU = {"deepseek_v3", "lfm2"}


def main(chosen):
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR", "VLLM_NO_USAGE_STATS": "1"}
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    # Not at the top, which the process that sends the weights would import again.
    from vllm.model_executor.models import registry

    from tests import gpu_check, tiny
    from tests.families import FAMILIES
    from tests.gpu import ON_THE_STUB, families

    if unknown := set(chosen) - set(FAMILIES):
        sys.exit(f"There is no family {sorted(unknown)}. There are {FAMILIES}.")
    registry._run_in_subprocess = lambda function: function()  # or it imports vLLM anew to look at each model's class
    usual = [family for family in FAMILIES if tiny.DEVICE != "cpu" or family not in NOT_ON_A_CPU]
    kind, check = ("bits", families.check_bits) if ON_THE_STUB else ("logprobs", families.check_logprobs)
    checks = {f"{kind}-{family}": (partial(check, family=family), ()) for family in chosen or usual}
    gpu_check.run(checks, ())


if __name__ == "__main__":
    main(sys.argv[1:])
