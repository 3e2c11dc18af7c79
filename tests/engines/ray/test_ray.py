"""Real Ray, with two nodes on this machine."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import lightning as L
import psutil
import pytest
import ray
import torch

from lightning_rollout import RayEngine, RayReference, RayRewardModel, RewardModel, TransformersEngine, make_algorithm
from lightning_rollout.engines.ray.replica import RayReplica
from lightning_rollout.engines.ray.transport import BroadcastTransport
from lightning_rollout.errors import EngineError
from lightning_rollout.services import RunContext
from lightning_rollout.weights.export import Load
from tests import tiny
from tests.runs import fit, make_module
from tests.support import strategies
from tests.support.backends import documented_backend
from tests.support.ranks import ENVIRONMENT, SCRIPT, reports
from tests.support.servers import free_port, two_ray_nodes

GAP = "sampling/sampling_logp_difference/mean"


@pytest.fixture(scope="module")
def address():
    with two_ray_nodes() as address:
        yield address


def on_ray(address, replicas=2, **options):
    return RayEngine(replicas, address, backend="transformers", buffer_bytes=20_000, **options)


def engine_process(replica):
    return psutil.Process(ray.get(replica.actors[0].pid.remote())).children()[0]


def test_asynchronous_training_learns_within_its_bound_while_one_engine_always_serves(address, monkeypatch):
    def load(self, replicas, *args):
        loading.append((len(replicas), sum(one.serving for one in pool().members.values())))
        return original(self, replicas, *args)

    class Watch(L.Callback):
        def setup(self, trainer, *_, **__):
            self.rollout = trainer.callbacks[0]

        def on_train_batch_start(self, *_):
            overlapping.append(sum(len(one.running) for one in pool().members.values()))

    def pool():
        return watch.rollout.run.generation.pool

    original, loading, overlapping, watch = BroadcastTransport.send, [], [], Watch()
    monkeypatch.setattr(BroadcastTransport, "send", load)
    data, rollout = {"train": tiny.make_rows(200), "val": tiny.make_rows(4)}, {"max_staleness": 2, "num_generations": 8}
    run = fit(
        on_ray(address, min_serving=1),
        data=data,
        rollout=rollout,
        callbacks=[watch],
        max_steps=25,
        val_check_interval=10,
    )
    assert run.metrics[-1]["reward"] > run.metrics[0]["reward"] + 0.4
    assert max(metrics["weights/staleness"] for metrics in run.metrics) in (1, 2) and any(overlapping)
    assert set(loading[1:]) == {(1, 1)}
    assert all(
        run.metrics[-1][f"engines/{index}/{name}"] > 0
        for index in range(2)
        for name in ("requests", "version", "latency_p99")
    )


@pytest.mark.filterwarnings("ignore:Engine . failed")
def test_a_killed_and_a_hung_engine_lose_no_prompt_and_are_replaced_with_current_weights(address, monkeypatch):
    """The second fault comes while the first engine is still away, so for a moment there is none."""

    async def generate(self, request, watch=None):
        answer = asyncio.ensure_future(original(self, request, watch))
        try:
            if self.version in faults and self not in victims:
                victims.append(self)
                fault = faults.pop(self.version)
                (await asyncio.to_thread(engine_process, self)).send_signal(fault)
                await original(self, request, watch)
            return await answer
        finally:
            answer.cancel()

    original, faults, victims = RayReplica.generate, {1: signal.SIGKILL, 2: signal.SIGSTOP}, []
    monkeypatch.setattr(RayReplica, "generate", generate)
    data = {"train": tiny.make_rows(20), "shuffle": False}
    with pytest.warns(UserWarning, match="failed, and is replaced") as caught:
        run = fit(on_ray(address, health_timeout=8), make_module(learning_rate=0.03), data, max_steps=5)
    causes = "\n".join(str(one.message) for one in caught)
    assert "process is gone" in causes
    assert "did not answer" in causes or "could not be broadcast" in causes  # a sync may meet the silence first
    assert run.rows == [list(range(start, start + 4)) for start in range(0, 20, 4)] and len(run.episodes) == 80
    assert [metrics["weights/staleness"] for metrics in run.metrics] == [0] * 5
    assert max(metrics[GAP] for metrics in run.metrics) < 1e-4


def test_one_vllm_engine_spans_both_nodes_and_takes_only_the_adapter(address, monkeypatch):
    def load(self, replicas, transfer):
        loads.append(transfer.load)
        return original(self, replicas, transfer)

    original, loads = BroadcastTransport.send, []
    monkeypatch.setattr(BroadcastTransport, "send", load)
    engine = RayEngine(1, address, 2, "vllm", tensor_parallel_size=2, kv_cache_memory_bytes=1 << 26, enable_lora=True)
    run = fit(engine, make_module(learning_rate=0.03, peft_config=strategies.lora()), max_steps=3)
    assert loads == [Load.WEIGHTS, *[Load.ADAPTER] * 3] and max(metrics[GAP] for metrics in run.metrics) < 0.02
    assert tiny.logprob_gap(tiny.make_model(), [episode.turns[0] for episode in run.episodes[-16:]]) > 0.1


def test_a_backend_of_your_own_runs_on_ray(address):
    engine = RayEngine(1, address, backend=documented_backend())
    run = fit(engine, make_module(learning_rate=0.03), max_steps=3)
    assert len(run.episodes) == 48 and max(metrics[GAP] for metrics in run.metrics) < 1e-4


def test_frozen_models_on_ray_give_the_gradient_of_local_ones(address, transformers_engine, classifier_folder):
    tiny.make_model(seed=3).save_pretrained("teacher")
    tiny.make_tokenizer().save_pretrained("teacher")
    local, remote = (
        fit(
            transformers_engine,
            make_module(algorithm=make_algorithm("grpo", beta=0.5, reference=reference)),
            rollout={"reward_funcs": reward, "temperature": 0.7},
            max_steps=1,
        )
        for reference, reward in [
            ("teacher", RewardModel(classifier_folder)),
            (RayReference("teacher", address), RayRewardModel(classifier_folder, address)),
        ]
    )
    assert tiny.relative_error(remote.gradients[0], local.gradients[0]) < 1e-4 and not ray.is_initialized()
    assert remote.metrics[0]["kl"] == pytest.approx(local.metrics[0]["kl"], rel=1e-4)


def test_a_cluster_without_room_says_so(address):
    with pytest.raises(EngineError, match="no room for 4 x"):
        fit(RayEngine(1, address, 4, "vllm", tensor_parallel_size=4, start_timeout=1))
    assert not ray.is_initialized()


def test_trainers_on_two_machines_match_one_process_with_colocated_engines_and_with_rays(address):
    strategies.save_model("llama")
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    nodes = [
        subprocess.Popen(
            [*launcher, f"--node-rank={node}", *SCRIPT, "across_nodes", address], env=os.environ | ENVIRONMENT
        )
        for node in range(2)
    ]
    try:
        with strategies.started(TransformersEngine(), "llama") as engine:
            strategies.run_cases(engine, "llama", ["one"], 1)
        assert [node.wait(400) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    first, second = reports(Path(), "nodes")
    assert all(
        gap < 1e-4 and strategies.error_against_one_process(Path(), case) < 1e-4 for case, gap in first["gaps"].items()
    )
    rows = [row for report in (first, second) for step in report["rows"] for row in step]
    assert len(set(rows)) == len(rows) == 16 and set(range(12)) <= set(rows)


def test_a_frozen_model_for_which_ray_has_no_gpu_is_an_error(address, model_folder):
    reference, gpu = RayReference(model_folder, address, timeout=2), torch.device("cuda", 0)
    with closing(reference), pytest.raises(EngineError, match="It needs 1 GPUs, and Ray has 0 free"):
        reference.start(RunContext(gpu, [gpu], None, None, None))


def test_colocated_engines_under_ray_train(address, tmp_path, sigterm_handler_restored):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment
    from ray.train.torch import TorchTrainer

    def train():
        options = {"strategy": RayDDPStrategy(), "plugins": [RayLightningEnvironment()], "devices": "auto"}
        run = fit("transformers", default_root_dir=tmp_path, **options)
        torch.save(run.gradients, tmp_path / f"{run.trainer.global_rank}.pt")

    with ray.init(address, runtime_env={"env_vars": {"PYTHONPATH": ENVIRONMENT["PYTHONPATH"]}}):
        scaling = ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD")
        TorchTrainer(train, scaling_config=scaling, run_config=RunConfig(storage_path=str(tmp_path))).fit()
    assert tiny.relative_error(torch.load("1.pt")[1], fit("transformers").gradients[1]) < 1e-4


def test_without_an_address_ray_starts_here_on_loopback_and_ends_with_the_run(monkeypatch):
    def listening(processes):
        return {one.laddr for process in processes for one in process.net_connections() if one.status == "LISTEN"}

    class Look(L.Callback):
        def on_train_batch_end(self, *_):
            found.extend(set(this.children(recursive=True)) - before)
            self.addresses = listening([*found, this]) - earlier

    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", raising=False)
    this, look, found = psutil.Process(), Look(), []
    before, earlier = set(this.children(recursive=True)), listening([this])
    fit(RayEngine(backend="transformers"), callbacks=[look], max_steps=1)
    assert {one.ip.removeprefix("::ffff:") for one in look.addresses} == {"127.0.0.1"}
    assert [one for one in psutil.wait_procs(found, 15)[1] if one.status() != "zombie"] == []
