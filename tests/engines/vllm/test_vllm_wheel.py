"""Every name, argument and route that we use exists in the newest vLLM that we support."""

import ast
import re
import tomllib

import pytest
from packaging.requirements import Requirement

from lightning_rollout.engines.remote import replica as remote_replica
from lightning_rollout.engines.sizing import Workload, sized_arguments
from lightning_rollout.engines.spec import sampling_arguments
from lightning_rollout.engines.vllm import engine as vllm_engine
from lightning_rollout.records import Request, Sampling
from tests.support.paths import ROOT
from tests.support.vllm_wheel import find, members, parameters, sources, text, wheel

OURS = {file: file.read_text() for file in (ROOT / "lightning_rollout").rglob("*.py")}
USING_VLLM = [source for source in OURS.values() if re.search(r"from (lightning_rollout\.patches\.)?vllm", source)]
NODES = [node for source in USING_VLLM for node in ast.walk(ast.parse(source))]
IMPORTED = {
    alias.name: node.module
    for node in NODES
    if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vllm"
    for alias in node.names
}
# Our expressions that stand for an instance of one of vLLM's classes. What we do with each is read from our code.
INSTANCES = {
    "self._llm": "v1.engine.async_llm:AsyncLLM",
    "self._headless": "v1.executor.multiproc_executor:MultiprocExecutor",
    "arguments": "engine.arg_utils:AsyncEngineArgs",
    "current_platform": "platforms.interface:Platform",
    "result": "outputs:RequestOutput",
    "output": "outputs:CompletionOutput",
    "flat": "logprobs:FlatLogprobs",
    "manager": "lora.model_manager:LoRAModelManager",
    "worker_manager": "lora.worker_manager:WorkerLoRAManager",
    "worker_manager.lora_config": "config.lora:LoRAConfig",
    "mapper": "model_executor.models.utils:WeightsMapper",
    "self.model_config": "config.model:ModelConfig",
    "self.model_runner": "v1.worker.gpu.model_runner:GPUModelRunner",
    "self._group": "distributed.device_communicators.pynccl:PyNcclCommunicator",
    "layer.quant_method": "model_executor.layers.fused_moe:UnquantizedFusedMoEMethod",
}
# And what we name only in text.
BY_NAME = {
    "v1.worker.gpu_worker:Worker": "check_health reload_weights get_model model_config model_runner device rank "
    "initialize_from_config wake_up",
    "engine.arg_utils:AsyncEngineArgs": "nnodes node_rank master_addr master_port tensor_parallel_size quantization",
    "config.vllm:VllmConfig": "model_config weight_transfer_config",
    "config.model:ModelConfig": "logprobs_mode hf_overrides",
    "sampling_params:SamplingParams": " ".join(sampling_arguments(Request([], Sampling(1), 0))),
    "entrypoints.openai.completion.protocol:CompletionRequest": " ".join(
        [*sampling_arguments(Request([], Sampling(1), 0)), *remote_replica._NEUTRAL]
    )
    + " model prompt logprobs return_token_ids echo skip_special_tokens",
    "entrypoints.openai.completion.protocol:CompletionResponseChoice": "token_ids logprobs finish_reason text",
    "distributed.weight_transfer.nccl_common:NCCLWeightTransferInitInfo": (
        "master_address master_port rank_offset world_size packed"
    ),
    "distributed.weight_transfer.nccl_engine:NCCLWeightTransferUpdateInfo": "names shapes dtype_names",
}


def members_of(place):
    module, name = place.split(":")
    return members(f"vllm.{module}", name)


def assert_accepts(definition, call, skipped=0):
    """`skipped` counts `self`."""
    accepted = parameters(definition)[skipped:]
    assert len(call.args) <= len(accepted), ast.unparse(call)
    assert definition.args.kwarg or {one.arg for one in call.keywords} - {None} <= set(accepted), ast.unparse(call)


def test_the_wheel_is_the_newest_that_the_extra_allows():
    (extra,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["vllm"]
    major, minor = map(int, re.search(r"vllm-(\d+)\.(\d+)\.[^/]*whl", wheel().filename).groups())
    allowed = Requirement(extra).specifier
    assert f"{major}.{minor}" in allowed and f"{major}.{minor + 1}" not in allowed


@pytest.mark.parametrize("name", IMPORTED)
def test_an_imported_name_takes_what_we_give_it(name):
    module, definition = find(IMPORTED[name], name)
    for node in NODES:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == name and name not in INSTANCES:
            assert find(module, node.attr) if definition is None else node.attr in members(module, name)
        if not isinstance(node, ast.Call) or ast.unparse(node.func).partition(".")[0] != name:
            continue
        if definition is None:  # a module
            assert_accepts(find(module, node.func.attr)[1], node)
        elif isinstance(definition, ast.FunctionDef):
            assert_accepts(definition, node)
        elif method := members(module, name).get(getattr(node.func, "attr", "__init__")):
            assert_accepts(method, node, 1)
        else:
            assert {one.arg for one in node.keywords} - {None} <= members(module, name).keys()


@pytest.mark.parametrize("expression", INSTANCES)
def test_an_instance_has_what_we_use(expression):
    known = members_of(INSTANCES[expression])
    used = [node for node in NODES if isinstance(node, ast.Attribute) and ast.unparse(node.value) == expression]
    assert used and {node.attr for node in used} <= known.keys()
    for node in NODES:
        if isinstance(node, ast.Call) and node.func in used:
            assert_accepts(known[node.func.attr], node, 1)


@pytest.mark.parametrize("place", BY_NAME)
def test_what_we_name_in_text(place):
    assert set(BY_NAME[place].split()) <= members_of(place).keys()


def test_engine_arguments():
    backend = ast.parse(OURS[ROOT / "lightning_rollout/engines/vllm/backend.py"])
    tables = [
        one
        for one in ast.walk(backend)
        if isinstance(one, ast.Dict) and re.search("'(model|enable_lora)'", ast.unparse(one))
    ]
    passed = {key.value for table in tables for key in table.keys} | {"gpu_memory_utilization"}
    passed |= vllm_engine.GPU_DEFAULTS.keys() | sized_arguments(Workload(8, 64, 0, 1, 64), 1 << 34, {}).keys()
    passed |= vllm_engine.CPU_DEFAULTS.keys() | vllm_engine._FIXED_ARGUMENTS.keys()
    assert len(tables) == 2 and passed <= members_of("engine.arg_utils:AsyncEngineArgs").keys()


def test_environment_variables():
    named = {name for source in OURS.values() for name in re.findall(r"\bVLLM_[A-Z_0-9]+", source)}
    assert len(named) > 5 and all(find("vllm.envs", name) for name in named)


def test_the_words_for_a_lost_worker():
    (words,) = re.findall('LOST_WORKER = "(.+)"', OURS[ROOT / "lightning_rollout/engines/vllm/backend.py"])
    assert f'raise RuntimeError("{words}' in text("vllm.v1.executor.multiproc_executor")


def test_routes():
    served = "\n".join(text(module) for module in sources() if module.startswith("vllm.entrypoints"))
    routes = set(re.findall(r'\.(?:get|post|api_route)\(\s*"(/[\w/]+)"', served))
    remote = "\n".join(source for file, source in OURS.items() if file.parent.name == "remote")
    called = dict(re.findall(r'"(/[a-z_]+)(?:\?(\w+)=\w+)?"', remote))
    assert len(called) > 10 and {*called, "/v1/completions", "/v1/models"} <= routes
    assert all(re.search(rf"\b{query}: ", served) for query in filter(None, called.values()))


def test_a_name_that_is_not_there_is_noticed():
    with pytest.raises(LookupError):
        find("vllm", "AsyncEngineArguments")
    with pytest.raises(AssertionError):
        assert_accepts(members_of(INSTANCES["self._llm"])["sleep"], ast.parse("f(depth=1)").body[0].value, 1)
