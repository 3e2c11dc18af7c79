import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

from lightning_rollout.endpoint.guard import Refusal
from lightning_rollout.endpoint.store import Store
from lightning_rollout.errors import InputError, StoreError
from lightning_rollout.records import Completion, Images
from tests.support.paths import FORMATS
from tests.support.ranks import ENVIRONMENT
from tests.support.servers import free_port
from tests.support.serving import Outside, serve, wait_for

CALL = Completion([1, 2], [3, 4], [-0.1, -2.5], "stop", 7, resumed=((1, 8),))


@pytest.fixture(scope="module")
def postgres():
    """Returns a function that makes an empty database, and gives its URL."""
    search_path = os.pathsep.join([os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))])
    programs = (
        Path(shutil.which("initdb", path=search_path) or pytest.fail("PostgreSQL is not installed.")).resolve().parent
    )
    with tempfile.TemporaryDirectory() as folder:
        user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        os.chmod(folder, 0o777)

        def run(program, *arguments):
            subprocess.run(
                [programs / program, *arguments], user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL
            )

        def database(name):
            run("createdb", "-h", folder, "-U", "test", name)
            return f"postgresql+psycopg://test@/{name}?host={folder}"

        run("initdb", "-U", "test", "-E", "UTF8", "--no-sync", "data")
        run("pg_ctl", "-D", "data", "-o", f"-k {folder} -h ''", "start")
        yield database
        run("pg_ctl", "-D", "data", "-m", "immediate", "stop")


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    return request.getfixturevalue("postgres")(tmp_path.name) if request.param == "postgres" else "sqlite:///store.db"


def add_group(store, task, commit=True):
    store.add_calls([(f"{task}{run}", CALL, "text") for run in range(2)])
    for run in range(2):
        store.add_feedback(run, [f"{task}{run}"], task, str(run))
    if commit:
        store.commit([task])


def test_what_is_stored_comes_back_whole_in_the_order_of_commits(url):
    rich = Completion([1], [2], [-1.0], "length", 0, np.ones((1, 2, 2), int), 3, Images((b"\0png",), [5], 0))
    odd_task = "\0'; DROP TABLE rollout_calls; --é"
    with closing(Store(url, "words")) as store:
        add_group(store, "second", commit=False)
        store.add_calls([("b", rich, "\0"), ("a", CALL, "text")])
        store.add_feedback(0.1, ["b", "a"], odd_task, "run")
        with pytest.raises(Refusal, match="No call"):
            store.add_feedback(1, ["\0"], "task", "0")
        assert (store.commit([odd_task]), store.take(0, 2), store.commit(None)) == ([1], [], [2])
    with closing(Store(url, "words")) as store:
        first, second = store.take(0, 2)
        assert (first.task, second.task, store.take(1, 1)) == (odd_task, "second", [second])
        (episode,) = first.episodes
        assert (episode.reward, episode.turns[1], episode.turns[0].images) == (0.1, CALL, rich.images)
        assert episode.turns[0].routed_experts.tolist() == rich.routed_experts.tolist()
        assert list(store.counts(after=1).values()) == [4, 2, 1, 0]


def test_retention_removes_only_what_was_trained_or_never_rewarded(url):
    with closing(Store(url, "words")) as store:
        for task in ("trained", "taken", "ready"):
            add_group(store, task)
        add_group(store, "uncommitted", commit=False)
        store.add_calls([("unrewarded", CALL, "")])
        store.take(0, 2)
        store.prune(60, last_trained=1)
        assert len(store.take(0, 3)) == 3
        store.prune(0, last_trained=1)
        store.commit(None)
        assert [(group.number, group.task) for group in store.take(0, 3)] == [
            (2, "taken"),
            (3, "ready"),
            (4, "uncommitted"),
        ]
        with pytest.raises(Refusal, match="No call"):
            store.add_feedback(1, ["unrewarded"], "task", "0")


def test_a_store_serves_one_run_and_one_tokenizer(url):
    with closing(Store(url, "words")) as first:
        with pytest.raises(InputError, match="another tokenizer"):
            Store(url, "letters")
        add_group(first, "task")
        with closing(Store(url, "words")), pytest.raises(StoreError, match="Another run"):
            first.take(0, 1)


def test_format_1_opens_and_a_later_one_is_refused():
    with closing(sqlite3.connect("store.db")) as database:
        database.executescript((FORMATS / "store-1.sql").read_text())
        with closing(Store("sqlite:///store.db", "words")) as store:
            ((_, task, episodes),) = store.take(0, 1)
        assert (task, [(one.reward, one.turns) for one in episodes]) == ("task", [(0, [CALL]), (1, [CALL])])
        database.executescript("UPDATE rollout_facts SET value = '2' WHERE name = 'format'")
    with pytest.raises(InputError, match="upgrade"):
        Store("sqlite:///store.db", "words")


def test_a_run_trains_from_postgresql(transformers_engine, postgres):
    def agent(outside):
        texts = outside.reward_group("task")
        outside.commit()
        return texts

    run = serve(transformers_engine, agent, endpoint={"store": postgres("run")})
    assert [episode.text for episode in run.episodes] == run.result and not Path("experiences.sqlite").exists()


def test_two_ranks_serve_and_after_sigkill_each_acknowledged_group_is_trained_once(transformers_engine):
    port = free_port()
    command = [sys.executable, "-m", "tests.support.scripted_endpoint", str(port), "2", "9"]
    trainer, outside = (
        subprocess.Popen(command, env=ENVIRONMENT, process_group=0),
        Outside(f"http://127.0.0.1:{port}/v1"),
    )

    def trained():
        files = Path().glob("trained-*.jsonl")
        return sorted(json.loads(line) for file in files for line in file.read_text().splitlines())

    def is_up():
        assert trainer.poll() is None
        with suppress(httpx.ConnectError):
            return outside.http.get("/health")

    try:
        wait_for(is_up, 300)
        for task in "abcdefg":
            outside.chat([{"role": "user", "content": f"w{ord(task) % 30}"}], n=4)
            outside.reward_group(task)
            outside.commit()
        wait_for(lambda: len(trained()) == 6)
        outside.reward_group("h")
        metrics = outside.metrics()
    finally:
        os.killpg(trainer.pid, signal.SIGKILL)
    assert all(metrics[f"rollout/model_{rank}/total_request_count"] for rank in range(2))
    assert trained() == [[0, "a"], [0, "b"], [1, "c"], [1, "d"], [2, "e"], [2, "f"]]
    # The checkpoint is from before e and f, g was waiting for a second group, and h was not committed.
    resumed = serve(transformers_engine, lambda outside: outside.commit(), steps=6, ckpt_path="checkpoints/last.ckpt")
    assert [group.prompt.content for _, batch in resumed.batches for group in batch.groups] == list("efgh")
