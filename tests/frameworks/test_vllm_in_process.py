"""vLLM's engines inside the trainers' processes."""

import asyncio
import os

import pytest
import torch.distributed as dist

import affinec
from tests.frameworks.following import PROMPT, FsdpTrainer, error_of, tiny_llama
from tests.frameworks.vllm_server import ENGINE_OPTIONS, ENVIRONMENT, answer_of, greedy
from tests.launch import launch

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_llama(seed=0).save_pretrained(folder := tmp_path_factory.mktemp("served"))
    return str(folder)


def colocated_trainer(folder, tp):
    """Returns the errors of this rank's engine."""
    rank = str(dist.get_rank())
    launcher = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    os.environ.update(ENVIRONMENT | launcher | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    import vllm

    llm = vllm.LLM(folder, tensor_parallel_size=tp, distributed_executor_backend="external_launcher", **ENGINE_OPTIONS)
    cached = []

    def ask(_):
        (output,) = llm.generate([{"prompt_token_ids": PROMPT}], greedy(), use_tqdm=False)
        cached.append(output.num_cached_tokens)
        return answer_of(output)

    trainer = FsdpTrainer(ask)
    with affinec.connect_vllm(trainer.model, [llm], timeout=120) as sync:
        trainer.step_and_sync(sync)
        trainer.step_and_sync(sync, lambda: sync.start().wait())
        assert sync.program.size == 4 and cached[2] > 0 == cached[3]
    if hasattr(vllm.distributed.weight_transfer.factory, "WeightTransferTrainerFactory"):
        through_the_trainer_api(trainer, llm)
    return trainer.errors


def through_the_trainer_api(trainer, llm):
    from vllm.distributed.weight_transfer.base import ModuleSource
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

    from affinec.integrations.vllm.engines import AffinecInitInfo

    info = AffinecInitInfo(rank=dist.get_rank(), address="127.0.0.1", timeout=120)
    engine = WeightTransferTrainerFactory.trainer_init(info, client=llm, source=ModuleSource(trainer.model))
    assert trainer.step_and_sync(engine.sync, engine.send_weights).version == "3"
    engine.shutdown()


@pytest.mark.parametrize("tp", [1, 2])
def test_every_rank_follows_under_the_external_launcher(folder, tp):
    errors = launch(colocated_trainer, 2, folder, tp)
    print("errors:", errors)
    assert max(map(max, errors)) < 1e-4


def asynchronous_trainer(folder):
    os.environ.update(ENVIRONMENT)
    dist.destroy_process_group()  # the engine's core is forked, and makes its own
    from vllm import AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    async def main():
        engine, model = AsyncLLM.from_engine_args(AsyncEngineArgs(folder, **ENGINE_OPTIONS)), tiny_llama(seed=1)

        async def error():
            outputs = [
                each async for each in engine.generate({"prompt_token_ids": PROMPT}, greedy(), os.urandom(8).hex())
            ]
            return error_of(model, answer_of(outputs[-1]))

        try:
            with pytest.raises(affinec.AffinecError, match=r"asyncio\.to_thread"):
                affinec.connect_vllm(model, [engine])
            with await asyncio.to_thread(affinec.connect_vllm, model, [engine], prefetch=True, timeout=120) as sync:
                before = await error()
                await asyncio.to_thread(sync.start().wait)
                return before, await error(), await engine.is_paused()
        finally:
            engine.shutdown()

    return asyncio.run(main())


def test_an_async_llm_follows(folder):
    ((before, after, paused),) = launch(asynchronous_trainer, 1, folder)
    assert before > 0.01 and after < 1e-4 and not paused
