"""Spares the start of vLLM a process, in which it would import itself again only to look at a model's class."""


def inspect_models_here():
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()


def make_backend(spec, /, **options):
    """For an engine's `backend`."""
    from lightning_rollout.engines.vllm.backend import VLLMBackend

    inspect_models_here()
    return VLLMBackend(spec, options)
