"""vLLM's side of a sync. docs/vllm.md is the manual, and `affinec/sync/` has all that does not name vLLM.

on a trainer          connect.py, clients.py; for vLLM's trainer API, engines.py and weight_source.py
in the engine core    scheduler.py
in a worker           backend.py, model.py
"""

import logging
from importlib import import_module

BACKEND = "affinec"


def register() -> None:
    """The entry point. vLLM calls it in each of its processes, maybe twice, whether it is to be synced or not."""
    try:
        from vllm.distributed.weight_transfer import factory
        from vllm.v1.engine.core import EngineCore

        for name, module, engine in (
            ("WeightTransferEngineFactory", "backend", "AffinecBackend"),
            ("WeightTransferTrainerFactory", "engines", "AffinecTrainerEngine"),  # from vLLM 0.29
        ):
            if (registry := getattr(factory, name, None)) and BACKEND not in registry._registry:
                registry.register_engine(BACKEND, f"{__name__}.{module}", engine)
        import_module(f"{__name__}.scheduler").hook_engine_core(EngineCore)
    except Exception as error:  # the server must start all the same
        logging.getLogger("vllm.affinec").warning("affinec cannot update this vLLM: %r", error)
