"""What the command settles before Hydra reads its arguments, and before its processes have met."""

import os
import re
import secrets
import socket
import sys
import time
from functools import cache
from hashlib import blake2b
from pathlib import Path

_DEMO = "experiment=last_word"
_NOT_THE_DEMO = re.compile(
    r"[+~]*(experiment\b|(model\.name|data\.train|data\.train\._target_)=|data=(?!default$)|model=(?!default$|q?lora$))"
    r"|--config-name|-cn"
)


def with_demo(arguments: list[str]) -> list[str]:
    """Adds the demo's experiment to a command line that names no experiment, model or data."""
    if any(map(_NOT_THE_DEMO.match, arguments)):
        return arguments
    overrides = (place for place, one in enumerate(arguments) if re.match(r"~|[^-].*=", one))
    place = next(overrides, 0)  # Hydra takes its overrides only in one unbroken run
    return [*arguments[:place], _DEMO, *arguments[place:]]


@cache
def run_name() -> str:
    """A name that no other run has. It is the same for all ranks on a machine, and after SLURM requeues the job."""
    environment = os.environ
    job = environment.get("SLURM_JOB_ID")
    if job and environment.get("SLURM_JOB_NAME") not in ("bash", "interactive"):  # Lightning's test for a batch job
        return f"slurm-{job}-{_tag(sys.argv[1:])}"  # and not its step, whose number grows with each requeue
    if "SLURM_STEP_ID" in environment and int(environment.get("SLURM_NTASKS", "1")) > 1:
        return f"slurm-{job}.{environment['SLURM_STEP_ID']}"
    if torchrun := environment.get("TORCHELASTIC_RUN_ID"):
        launched = float(_start_time(os.getppid()))
        tag = _tag([socket.gethostname(), os.getppid(), torchrun])
    else:
        launched = time.time()
        tag = secrets.token_hex(3)
    return time.strftime(f"%Y-%m-%d_%H-%M-%S_{tag}", time.localtime(launched))


def was_requeued() -> bool:
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0) > 0


def _tag(value: object) -> str:
    return blake2b(repr(value).encode(), digest_size=3).hexdigest()


def _start_time(pid: int) -> int:
    """When a process started, in seconds since the epoch."""
    ticks = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])
    booted = int(Path("/proc/stat").read_text().partition("btime")[2].split()[0])
    return booted + ticks // os.sysconf("SC_CLK_TCK")
