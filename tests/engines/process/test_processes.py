"""Engines as processes: their environment, their failures and their end."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch

from lightning_rollout import TransformersEngine, VLLMEngine
from lightning_rollout.engines import make_engine
from lightning_rollout.engines.process.client import engine_environment
from lightning_rollout.errors import EngineError, InputError
from lightning_rollout.records import Request, Sampling
from tests import tiny
from tests.runs import fit
from tests.support.paths import ROOT, search_path

SCRIPT = ["-m", "tests.support.scripted_run"]
GIB = 1 << 30


@pytest.fixture
def script_environment(tmp_path_factory):
    return os.environ | {"PYTHONPATH": search_path(ROOT), "TMPDIR": str(tmp_path_factory.mktemp("t"))}


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("engine_name", "ending"),
    [*(("transformers", ending) for ending in ("finish", "raise", signal.SIGINT)), ("vllm", signal.SIGKILL)],
)
def test_nothing_outlives_the_trainer(engine_name, ending, script_environment):
    Path("shm").mkdir()  # its own /dev/shm, which no other test writes to
    private = ["unshare", "-rm", "sh", "-c", 'mount --bind shm /dev/shm && exec "$@"', "sh"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [*private, sys.executable, *SCRIPT, "until_told", engine_name]
    with subprocess.Popen(command, env=script_environment, **pipes) as trainer:
        assert trainer.stdout.readline() == "trained\n"
        descendants = psutil.Process(trainer.pid).children(recursive=True)
        assert len(descendants) >= 2
        if isinstance(ending, str):
            print(ending, file=trainer.stdin, flush=True)
        else:
            trainer.send_signal(ending)
        assert (trainer.wait(60) == 0) == (ending == "finish")
    deadline = time.monotonic() + 10
    while any(map(alive, descendants)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(alive, descendants))
    assert not os.listdir("shm")
    assert not list(Path(script_environment["TMPDIR"]).glob("rollout-*"))


def test_an_exception_in_fit_closes_the_engine_while_the_program_lives_on():
    def broken(completions):
        raise KeyError("oops")

    engine, before = TransformersEngine(), psutil.Process().children()
    with pytest.raises(RuntimeError, match=r"'broken' failed.* On row"):
        fit(engine, rollout={"reward_funcs": broken})
    assert not engine.started
    assert psutil.Process().children() == before


def test_two_ranks_under_torchrun_give_the_one_process_gradient(script_environment):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    for arguments in ([*SCRIPT, "distributed", "1"], [*launcher, *SCRIPT, "distributed", "2"]):
        subprocess.run([sys.executable, *arguments], env=script_environment, check=True)
    alone, first, second = (torch.load(f"{name}.pt") for name in ("1-0", "2-0", "2-1"))
    assert [sorted(ours + theirs) for ours, theirs in zip(first["rows"], second["rows"], strict=True)] == [
        sorted(rows) for rows in alone["rows"]
    ]
    assert not second["rows"][-1]
    assert first["passes"] == second["passes"]
    assert any("rare" in metrics for metrics in alone["metrics"])
    for rank in (first, second):
        assert rank["launcher_kept"]
        for ours, expected in zip(rank["gradients"], alone["gradients"], strict=True):
            assert tiny.relative_error(ours, expected) < 1e-3
        for ours, expected in zip(rank["metrics"], alone["metrics"], strict=True):
            names = [name for name in expected if not name.startswith(("time/", "loss"))]
            assert [ours[name] for name in names] == pytest.approx([expected[name] for name in names], abs=1e-3)


def test_the_three_pieces_survive_being_pickled_for_ddp_spawn():
    run = fit("transformers", strategy="ddp_spawn", devices=2)
    assert run.trainer.callback_metrics["weights/version"] == 1


@pytest.mark.parametrize(
    ("listed", "index", "expected"),
    [(None, 3, "3"), ("4,5,6", 1, "5"), ("3, 1", 1, "1"), ("GPU-aaa,GPU-bbb", 1, "GPU-bbb")],
)
def test_the_engine_sees_its_ranks_gpu_and_no_launcher(listed, index, expected):
    launcher = "RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_USE_AGENT_STORE SLURM_PROCID"
    dropped = dict.fromkeys([*launcher.split(), "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"], "1")
    trainer = dropped | {"HF_HOME": "kept"} | ({"CUDA_VISIBLE_DEVICES": listed} if listed else {})
    environment = engine_environment(trainer, [torch.device("cuda", index)])
    assert environment.keys() == {"HF_HOME", "CUDA_VISIBLE_DEVICES", "PYTHONPATH"}
    assert environment["CUDA_VISIBLE_DEVICES"] == expected


def test_a_tensor_parallel_engine_sees_its_teams_gpus_in_their_order():
    team = [torch.device("cuda", index) for index in (2, 3)]
    assert engine_environment({"CUDA_VISIBLE_DEVICES": "7,6,5,4"}, team)["CUDA_VISIBLE_DEVICES"] == "5,4"


def test_engines_that_run_together_share_no_compile_cache_and_no_port(vllm_engine):
    def claims(engine):
        processes = psutil.Process(engine.process.pid).children(recursive=True)
        ports = {one.laddr.port for process in processes for one in process.net_connections() if one.status == "LISTEN"}
        return ports, {
            file.path for process in processes for file in process.open_files() if file.path.endswith("/lock")
        }

    with closing(VLLMEngine(kv_cache_memory_bytes=1 << 26)) as second:
        second.start(tiny.make_model().to(tiny.DEVICE), 64)
        (ports, caches), (other_ports, other_caches) = claims(vllm_engine), claims(second)
    assert len(caches) == len(other_caches) == 1 and caches != other_caches and not ports & other_ports


def test_a_tensor_parallel_size_that_does_not_divide_the_ranks_is_refused():
    with pytest.raises(InputError, match="must divide the Trainer's 1 ranks"):
        fit(VLLMEngine(tensor_parallel_size=2))


def test_an_engine_whose_supervisor_was_killed_still_closes():
    engine = TransformersEngine()
    engine.start(tiny.make_model(), 64)
    (server,) = psutil.Process(engine.process.pid).children()
    os.kill(engine.process.pid, signal.SIGKILL)
    engine.close()
    deadline = time.monotonic() + 10
    while alive(server) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not alive(server)


@pytest.mark.parametrize("during", ["generation", "sync"])
def test_an_engine_that_is_killed_raises_and_never_generates_again(during):
    def kill():
        psutil.Process(engine.process.pid).children()[0].kill()

    async def generate_and_kill():
        pending = asyncio.gather(*(engine.generate(Request([2, 3], Sampling(250), seed)) for seed in range(64)))
        await asyncio.sleep(0)
        kill()
        await pending

    class KillsWhenRead(dict):
        def items(self):
            kill()
            return super().items()

    model = tiny.make_model()
    with closing(TransformersEngine(buffer_bytes=1000)) as engine:
        engine.start(model, 256)
        tiny.wake(engine, model)
        with pytest.raises(EngineError, match="process is gone") as raised:
            if during == "generation":
                asyncio.run(generate_and_kill())
            else:
                model.model.layers[0]._buffers = KillsWhenRead()
                engine.load_weights(model, 1)
        assert "status -9" in raised.value.__notes__[0]
        with pytest.raises(EngineError):
            tiny.generate(engine, [[2]], Sampling(1))


def test_a_wake_that_does_not_fit_gives_the_figures_and_the_setting(vllm_engine, monkeypatch):
    def no_room(*_):
        raise EngineError("CUDA Error: out of memory at cumem_allocator.cpp")

    vllm_engine.sleep()
    monkeypatch.setattr(vllm_engine.process, "call", no_room)
    with pytest.raises(
        EngineError, match=r"needs [\d.]+ GiB to wake, and [\d.]+ GiB were free.*gpu_memory_utilization"
    ):
        vllm_engine.wake_weights()


def test_auto_is_transformers_only_where_vllm_is_absent(monkeypatch):
    assert isinstance(make_engine("auto"), VLLMEngine)
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert isinstance(make_engine("auto"), TransformersEngine)
    with pytest.raises(InputError, match="not installed"):
        make_engine("vllm")


def test_a_broken_vllm_is_an_error_and_no_fallback(tmp_path, monkeypatch):
    (tmp_path / "vllm.py").write_text("raise ImportError('libcudart.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(EngineError, match=r"libcudart\.so is missing"):
        fit("auto")


def test_a_failed_start_of_vllm_shows_its_root_cause(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")  # as on a GPU, where the cause is in another process
    with pytest.raises(EngineError, match="See root cause above") as failure:
        VLLMEngine(kv_cache_memory_bytes=1 << 15).start(tiny.make_model().to(tiny.DEVICE), 512)
    causes = failure.value.__notes__[0].partition("usually the cause:\n")[2].splitlines()
    assert "ValueError" in causes[0] and "KV cache" in causes[0]


def test_a_wrong_vllm_argument_is_named():
    with pytest.raises(InputError, match="logprobs_mode"):
        VLLMEngine(logprobs_mode="raw_logprobs")
    with pytest.raises(EngineError, match="Did you mean 'enforce_eager'"):
        VLLMEngine(enforce_eagre=True).start(tiny.make_model().to(tiny.DEVICE), 64)
