"""A name for a run on which all of its processes agree before they have met."""

import os
import time
from pathlib import Path


def run_name() -> str:
    """The time of the launch. SLURM's job and step take its place, since they are the same on every machine."""
    environment = os.environ
    if "SLURM_STEP_ID" in environment and int(environment.get("SLURM_NTASKS", "1")) > 1:
        return f"slurm-{environment['SLURM_JOB_ID']}.{environment['SLURM_STEP_ID']}"
    launched = _start_time(os.getppid()) if "TORCHELASTIC_RUN_ID" in environment else time.time()
    return time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(launched))


def _start_time(pid: int) -> int:
    ticks = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19])
    booted = int(Path("/proc/stat").read_text().partition("btime")[2].split()[0])
    return booted + ticks // os.sysconf("SC_CLK_TCK")
