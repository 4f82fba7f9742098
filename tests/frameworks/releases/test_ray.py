"""Two `LLM`s in real Ray actors. Only `make test-vllm-releases` may run it, since that keeps Ray on loopback."""

import os

import pytest
import torch.distributed as dist

import affinec
from tests.frameworks.following import PROMPT, FsdpTrainer, tiny_llama
from tests.frameworks.vllm_server import ENGINE_OPTIONS, ENVIRONMENT, answer_of, greedy
from tests.launch import launch

pytestmark = pytest.mark.timeout(900)

RAY_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def fsdp_trainer(address):
    import ray
    from vllm.distributed.weight_transfer.base import ModuleSource
    from vllm.distributed.weight_transfer.clients import RayVLLMWeightSyncClient
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

    from affinec.integrations.vllm.engines import AffinecInitInfo

    def ask(actor):
        (output,) = ray.get(actor.generate.remote([{"prompt_token_ids": PROMPT}], greedy(), use_tqdm=False))
        return answer_of(output)

    ray.init(address, namespace="test")
    actors, trainer = [ray.get_actor(name) for name in "ab"], FsdpTrainer(ask)
    with affinec.connect_vllm(trainer.model, actors, address="127.0.0.1", timeout=300) as sync:
        trainer.step_and_sync(sync)
        trainer.step_and_sync(sync)

    info, client = AffinecInitInfo(rank=dist.get_rank(), address="127.0.0.1"), RayVLLMWeightSyncClient(actors)
    engine = WeightTransferTrainerFactory.trainer_init(info, client=client, source=ModuleSource(trainer.model))
    for actor in actors:
        trainer._ask = lambda _, actor=actor: ask(actor)
        trainer.step_and_sync(engine.sync, engine.send_weights)
    engine.shutdown()
    return trainer.errors


def test_log_probabilities_follow_an_fsdp_trainer(tmp_path):
    os.environ.update(ENVIRONMENT | RAY_ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    import ray
    import vllm
    from ray._common.usage.usage_lib import get_cloud_from_metadata_requests
    from ray._private.accelerators.tpu import _get_tpu_metadata

    assert all(each.__name__ == "<lambda>" for each in (get_cloud_from_metadata_requests, _get_tpu_metadata))
    tiny_llama(seed=0).save_pretrained(tmp_path)
    cluster = ray.init(include_dashboard=False, num_cpus=2, namespace="test", object_store_memory=100 << 20)
    try:
        engine = ray.remote(vllm.LLM)
        options = ENGINE_OPTIONS | {"distributed_executor_backend": "uni"}
        actors = [engine.options(name=name).remote(str(tmp_path), **options) for name in "ab"]
        ray.get([actor.get_world_size.remote() for actor in actors])
        errors = launch(fsdp_trainer, 2, cluster.address_info["address"])
    finally:
        ray.shutdown()
    print("errors:", errors)
    assert max(map(max, errors)) < 1e-4
