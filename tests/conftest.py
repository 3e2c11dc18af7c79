import gc
import os
import signal
import sys

import psutil
import pytest

from lightning_rollout import TransformersEngine, VLLMEngine
from lightning_rollout.utils.memory import release_cached_memory
from tests import tiny
from tests.support.paths import SITE, search_path

os.environ["TRITON_F32_DEFAULT"] = "ieee"  # on a GPU, the fp32 comparisons need more than TF32
os.environ["PYTHONPATH"] = search_path(*filter(None, [os.environ.get("PYTHONPATH")]))
sys.path.append(str(SITE))  # engines and reward workers get this list as their PYTHONPATH


# Each takes a third of a 24 GB machine or more, and near its end Ray kills actors.
LARGEST_IN_MEMORY = {"test_command", "test_images", "test_ray", "test_remote", "test_strategies"}
GROWTH_WORTH_RETURNING = 20 << 20
SHARED_VLLM = pytest.StashKey[VLLMEngine]()


def shares_vllm(item):
    return not {"engine", "vllm_engine"}.isdisjoint(item.fixturenames)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file stays on one worker. So do all the largest files, and all that share the vLLM engine."""
    groups = dict.fromkeys(LARGEST_IN_MEMORY, "largest") | {one.path.stem: "vllm" for one in items if shares_vllm(one)}
    for item in items:
        item.add_marker(pytest.mark.xdist_group(groups.get(item.path.stem, item.path.stem)))
    # Its worker keeps gigabytes for a while afterwards, which must not meet the other large files.
    items.sort(key=lambda item: item.path.stem == "test_images")


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item):
    """The shared vLLM engine holds over a gigabyte, so it ends with the last test that can use it."""
    engine = item.session.stash.get(SHARED_VLLM, None)
    if engine and shares_vllm(item) and item is next(filter(shares_vllm, reversed(item.session.items))):
        engine.close()


def running(engine, model):
    engine.start(model.to(tiny.DEVICE), max_model_len=256)
    yield engine
    engine.close()


# The buffers are smaller than the largest tensor, so every test also splits tensors between them.
@pytest.fixture(scope="session")
def transformers_engine():
    yield from running(TransformersEngine(buffer_bytes=20_000), tiny.make_model())


@pytest.fixture(scope="session")
def vllm_engine(request):
    engine = VLLMEngine(buffer_bytes=20_000, kv_cache_memory_bytes=1 << 26)
    request.session.stash[SHARED_VLLM] = engine
    yield from running(engine, tiny.make_model())


@pytest.fixture(scope="session")
def scripted_engine():
    from tests.support import chats

    with chats.scripted_engine() as engine:
        yield engine


@pytest.fixture(params=["transformers_engine", "vllm_engine"])
def engine(request, monkeypatch):
    shared = request.getfixturevalue(request.param)
    monkeypatch.setattr(shared, "sleep_level", 2)  # undone after the test, whatever level that sets
    shared.sleep()
    return shared


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.make_model().save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def classifier_folder(tmp_path_factory):
    return tiny.save_classifier(tmp_path_factory.mktemp("models") / "judge")


@pytest.fixture(scope="module", autouse=True)
def memory_returned():
    """Training makes glibc keep what is freed, and one test's gigabytes would stay for the whole run."""
    this = psutil.Process()
    before = this.memory_info().rss
    yield
    if this.memory_info().rss > before + GROWTH_WORTH_RETURNING:  # a collection takes a second
        gc.collect()
        release_cached_memory(tiny.CPU)


@pytest.fixture
def sigterm_handler_restored():
    """For a test that calls `ray.init`, which installs one that exits and leaves it for the tests that follow."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
