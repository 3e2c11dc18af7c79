"""A stock `vllm serve` as engine, teacher and judge."""

import os
import time
from pathlib import Path

import psutil
import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_rollout import RemoteEngine, RemoteReference, make_algorithm
from lightning_rollout.errors import EngineError, InputError
from lightning_rollout.utils import retries
from lightning_rollout.utils.http_client import HttpClient
from tests import tiny
from tests.runs import fit, make_module
from tests.support.command import logged, tiny_run
from tests.support.servers import free_port, vllm_serve
from tests.support.serving import serve

KEY = "key-5f0c9a1e"


@pytest.fixture(scope="module")
def url(model_folder):
    # The CPU build does not reload a head that is tied to the embedding.
    untied = ["--hf-overrides", '{"tie_word_embeddings": false}']
    model = tiny.make_model(tie_word_embeddings=False)
    model.lm_head.weight.data = model.model.embed_tokens.weight.data.clone()
    model.generation_config.update(do_sample=True, repetition_penalty=3.0, top_k=2)  # which must not be used
    for part in (model, tiny.make_tokenizer()):
        part.save_pretrained(folder := model_folder.with_name("served"))
    arguments = ["--logprobs-mode=processed_logprobs", "--dtype=float32", f"--api-key={KEY}", *untied]
    with vllm_serve(folder, *arguments, VLLM_SERVER_DEV_MODE="1") as url:
        yield url


@pytest.fixture(autouse=True)
def with_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    monkeypatch.setattr(retries, "_FIRST_DELAY", 0.001)


def test_a_server_as_teacher_gives_the_logprobs_of_its_weights(url, transformers_engine):
    teacher = tiny.make_model(seed=3)
    fit(RemoteEngine(url, "shared"), make_module(teacher, learning_rate=0), max_steps=1)
    algorithm = make_algorithm("distill", teacher=RemoteReference(url, api_key_env="VLLM_API_KEY"))
    run = fit(transformers_engine, make_module(algorithm=algorithm), rollout={"reward_funcs": None}, max_steps=1)
    turns = [episode.turns[0] for episode in run.episodes]
    for turn, expected in zip(turns, tiny.padded_logprobs(teacher, turns), strict=True):
        assert turn.ref_logprobs == pytest.approx(expected.tolist(), abs=0.01)
    assert run.metrics[0]["kl"] > 0.3
    with pytest.raises(InputError, match="another vocabulary"):
        fit(transformers_engine, make_module(algorithm=algorithm, tokenizer=tiny.make_tokenizer(tiny.WORDS[::-1])))


@pytest.mark.parametrize("staleness", [0, 2])
def test_reward_rises_and_the_server_follows_the_trainer(url, staleness):
    rollout = {"max_staleness": staleness, "num_generations": 8, "temperature": 0.8}
    run = fit(RemoteEngine(f"{url}/v1", "shared"), data={"train": tiny.make_rows(100)}, rollout=rollout, max_steps=20)
    assert run.metrics[-1]["reward"] > run.metrics[0]["reward"] + 0.3 and not os.listdir("shared")
    assert max(metrics["weights/staleness"] for metrics in run.metrics) in range(bool(staleness), staleness + 1)
    assert staleness or max(metrics["sampling/sampling_logp_difference/max"] for metrics in run.metrics) < 0.02


def test_a_server_that_goes_away_mid_step_gets_the_weights_again_when_it_returns(url, monkeypatch):
    async def call(client, path, *args, **kwargs):
        paths.append(path)
        samples.extend(body for body in args[:1] if "return_token_ids" in body)
        if len(samples) == 20 and not outage:
            outage.append(time.monotonic())
        away = outage and time.monotonic() < outage[0] + 2
        return await original(nobody if away else client, path, *args, **kwargs)

    original, nobody, paths, outage = HttpClient.call, HttpClient(f"http://127.0.0.1:{free_port()}", None), [], []
    samples = []
    monkeypatch.setattr(HttpClient, "call", call)
    with pytest.warns(UserWarning, match="Engine 0 failed.*cannot be reached"):
        run = fit(RemoteEngine(url, "shared"), data={"shuffle": False})
    assert run.rows == [[0, 1, 2, 3], [4, 5, 6, 7]] and paths.count("/collective_rpc") == 3


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_server_whose_core_has_stopped_is_found(url, is_busy, monkeypatch):
    async def call(client, path, *args, **kwargs):
        if is_busy and path == "completions" and "return_token_ids" in args[0]:
            core.suspend()
        return await original(client, path, *args, **kwargs)

    (server,) = [one for one in psutil.Process().children() if f"--port={url.rpartition(':')[2]}" in one.cmdline()]
    (core,), original = [one for one in server.children() if "EngineCore" in one.name()], HttpClient.call
    monkeypatch.setattr(HttpClient, "call", call)
    stop = LambdaCallback(on_train_batch_end=lambda *_: core.suspend())
    try:
        with pytest.warns(UserWarning), pytest.raises(EngineError, match="did not answer for 5 s"):
            fit(RemoteEngine(url, "shared", health_timeout=5, max_restarts=0), callbacks=[stop])
    finally:
        core.resume()


def test_the_endpoint_serves_from_a_remote_engine(url):
    def agent(outside):
        for task in "ab":
            outside.reward_group(task)
            outside.commit()

    run = serve(RemoteEngine(url, "shared"), agent, steps=2)
    assert len(run.episodes) == 4 and run.metrics[0]["sampling/sampling_logp_difference/max"] < 0.02


def test_the_command_with_a_remote_engine_and_judge_leaves_no_key_behind(url, model_folder):
    judge = ["reward=judge", f"rollout.reward_funcs.url={url}", "rollout.reward_funcs.api_key_env=VLLM_API_KEY"]
    judge += ["+rollout.reward_funcs.max_completion_tokens=4", "callbacks.model_checkpoint.every_n_train_steps=1"]
    judge += ["rollout.max_failure_ratio=1"]
    output = tiny_run(model_folder, *judge, f"engine.urls=[{url}]", "engine.folder=shared", engine="remote")
    assert logged("rewards/judge/unreadable") == logged("frac_unscored") == [1, 1]  # the random model gives no score
    files = [file for file in Path("out").rglob("*") if file.is_file()]
    assert KEY not in output and any(file.suffix == ".ckpt" for file in files)
    assert not any(KEY.encode() in file.read_bytes() for file in files)


def test_a_server_that_cannot_serve_the_run_is_named(url, monkeypatch):
    with pytest.raises(InputError, match="cannot be reached"):
        fit(RemoteEngine([url, f"http://127.0.0.1:{free_port()}"], "shared"))
    with pytest.raises(InputError, match="holds 512 tokens"):
        fit(
            RemoteEngine(url, "shared"),
            make_module(tiny.make_model(max_position_embeddings=999)),
            rollout={"max_completion_length": 600},
        )
    with pytest.raises(InputError, match="cannot hold a key"):
        RemoteEngine(f"http://me:{KEY}@127.0.0.1:1")
    monkeypatch.setenv("VLLM_API_KEY", "wrong")
    with pytest.raises(EngineError, match="401"):
        fit(RemoteEngine(url, "shared"))
