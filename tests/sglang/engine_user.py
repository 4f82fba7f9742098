"""A program with an `sglang.Engine`, whose workers are spawned as SGLang does by default. It prints its errors."""

from tests.sglang import without_gpu  # noqa: F401

# isort: split
import asyncio
import faulthandler
import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import sglang

import affinec
from tests.frameworks.following import error_of, tiny_llama
from tests.sglang.server import LLAMA, SETTINGS, answer_of, question


def with_an_idle_loop(engine):
    model = tiny_llama(seed=1, **LLAMA)
    before = error_of(model, answer_of(engine.generate(**question())))
    with affinec.connect_sglang(model, [engine], timeout=60) as sync:
        sync.start().wait()
        assert sync.versions() == {engine: "1"}
        return before, error_of(model, answer_of(engine.generate(**question())))


async def with_a_running_loop(engine):
    model = tiny_llama(seed=2, **LLAMA)
    with pytest.raises(affinec.AffinecError, match=r"asyncio\.to_thread"):
        affinec.connect_sglang(model, [engine])
    with await asyncio.to_thread(affinec.connect_sglang, model, [engine], prefetch=True, timeout=60) as sync:
        under_way = asyncio.create_task(engine.async_generate(**question(100)))
        await asyncio.to_thread(sync.run)
        reply = await under_way
        assert len(reply["meta_info"]["weight_versions"]) == 1
        return error_of(model, answer_of(reply)), error_of(model, answer_of(await engine.async_generate(**question())))


def behind_a_handle(engine):
    """Like a Ray actor's, it makes one call at a time, on another thread."""
    model, actor = tiny_llama(seed=3, **LLAMA), ThreadPoolExecutor(1)
    sys.modules["ray"] = SimpleNamespace(get=lambda future: future.result())

    class Handle:
        collective_rpc = SimpleNamespace(remote=partial(actor.submit, engine.collective_rpc))

    before = error_of(model, answer_of(engine.generate(**question())))
    with affinec.connect_sglang(model, [Handle()], address="127.0.0.1", timeout=60) as sync:
        sync.run()
    return before, error_of(model, answer_of(engine.generate(**question())))


def shut_down_under_a_sync(engine):
    """A call that waits for the workers ends, as does any later one, and the process can exit."""
    model = tiny_llama(seed=4, **LLAMA)
    with affinec.connect_sglang(model, [engine], timeout=60) as sync:
        for worker in engine.get_all_child_pids():
            os.kill(worker, signal.SIGSTOP)
        threading.Timer(0.5, engine.shutdown).start()
        with pytest.warns(RuntimeWarning), pytest.raises(affinec.TransferError, match="has been shut down"):
            sync.run()
    with pytest.raises(affinec.TransferError, match="has been shut down"):
        affinec.connect_sglang(model, [engine], timeout=60)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(270, exit=True)  # so that a hang says where it is
    engine = sglang.Engine(model_path=sys.argv[1], **SETTINGS)
    errors = [with_an_idle_loop(engine), engine.loop.run_until_complete(with_a_running_loop(engine))]
    print(json.dumps([*errors, behind_a_handle(engine)]), flush=True)
    shut_down_under_a_sync(engine)
