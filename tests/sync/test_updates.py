"""connect_vllm against mock servers: updates, and servers that come and go. tests/frameworks/ has the real one."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import affinec
from affinec.runtime.transfer import Transfer
from affinec.sync import instalments, session
from tests.launch import launch
from tests.sync.conftest import SHAPES, assert_serving, copy_of, fail, soon, step
from tests.sync.mock_vllm import MockServer

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_every_run_updates_every_server_inside_a_reload(serve, weights):
    servers = [serve(1), serve(2, whole="conv.bias")]
    urls = [server.url for server in servers]
    with affinec.connect_vllm(weights, urls, timeout=20) as sync:
        assert not any(model.reloads for server in servers for model in server.models)
        program = sync.program
        for version in "12":
            step(weights)
            stats = sync.run(verify=True)
            for server in servers:
                assert_serving(server, weights)
            assert (stats.lost, stats.version, sync.servers) == ((), version, urls)
            assert sync.versions() == dict.fromkeys(urls, version) and stats.checksums.keys() == weights.keys()
        assert sync.run(version=1500).version == servers[0].version == "1500"
        assert sync.program is program and [model.surveys for model in servers[1].models] == [1, 1]
        everything = sum(tensor.nbytes for tensor in weights.values())
        assert sum(program.schedule(process).received_bytes for process in (1, 2, 3)) == 2 * everything + 3 * 24
        assert affinec.inspect(program).html()
    soon(lambda: all(each.ended.is_set() for server in servers for each in server.sessions))
    with pytest.raises(affinec.TransferError, match="closed"):
        sync.run()


def test_a_function_is_read_before_every_run(serve, weights):
    server = serve()
    with affinec.connect_vllm(lambda: weights, server.url, timeout=20) as sync:
        sync.run()
        weights = {name: tensor + 1 for name, tensor in weights.items()}
        sync.run()
    assert_serving(server, weights)


def test_a_state_dict_is_followed_through_an_offload(serve, weights):
    server, model = serve(), torch.nn.ParameterList(weights.values())
    state = dict(zip(weights, model.state_dict().values(), strict=True))
    with affinec.connect_vllm(state, server.url, timeout=20) as sync:
        model._apply(lambda tensor: tensor + 1)
        sync.run()
    assert_serving(server, {name: tensor + 1 for name, tensor in weights.items()})


def test_a_value_that_the_servers_dtype_cannot_hold_is_refused(serve, weights):
    server, weights = serve(), {name: tensor.double() for name, tensor in weights.items()}
    weights["embed.weight"][1, 1] = 1e39
    with (
        affinec.connect_vllm(weights, server.url, timeout=20) as sync,
        pytest.raises(affinec.TransferError, match=r"`embed.weight` has the value 1e\+39"),
    ):
        sync.run()


NEVER_CLOSED = """
import torch, affinec
from tests.sync.conftest import SHAPES
from tests.sync.mock_vllm import MockServer

weights = {name: torch.randn(shape) for name, shape in SHAPES.items()}
sync = affinec.connect_vllm(weights, MockServer(SHAPES, 1).url, timeout=20)
sync.run()
transfer = affinec.prepare_state_dicts(weights, {}, target_preset="hf", delta=True)
transfer.start()
"""


def test_what_is_never_closed_ends_in_silence():
    command, root = [sys.executable, "-c", NEVER_CLOSED], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")


def test_keywords_reach_both_ends(serve, weights):
    server, windows = serve(2), []
    budget = affinec.StagingBudget(32, 64)
    options = {"budget": budget, "transport": "gloo", "on_window": windows.append, "window": 1, "timeout": 20}
    with affinec.connect_vllm(weights, server.url + "/v1/", pause="keep", **options) as sync:
        assert sync.run().rounds > 5 and sync.program.budget == budget
        (group,) = server.sessions[0]._groups.values()
        assert group.transfers[0].transports == ("gloo",)
    assert_serving(server, weights)
    assert len(windows) == 1


def test_a_layerwise_reload_gets_its_slices_a_layer_at_a_time(serve, weights, monkeypatch):
    monkeypatch.setattr(instalments, "MOST_STAGED_BYTES", 100)
    monkeypatch.setattr(session, "MOST_STAGED_BYTES", 100)
    plain, layerwise, events = serve(), serve(2, layerwise=True, whole="conv.bias"), []
    model = layerwise.models[1]
    model.open_module = lambda module: events.append(("open", module))
    model.close_module = lambda module: events.append(("close", module))
    with affinec.connect_vllm(weights, [plain.url, layerwise.url], timeout=20) as sync:
        for _ in range(2):
            step(weights)
            events.clear()
            stats = sync.run(verify=True)
            assert_serving(plain, weights)
            assert_serving(layerwise, weights)
        assert stats.checksums.keys() == weights.keys()
        sliced = ["embed", *(f"layers.{n}.up" for n in range(3)), "lm_head"]
        assert events == [(what, model.module.get_submodule(name)) for name in sliced for what in ("open", "close")]
        (group,) = layerwise.sessions[1]._groups.values()
        assert len(group.transfers) == 4, "the plain server's, the embedding's, one for all layers, and the head's"
        assert len(group.party._memory) == 512 and not group.party._memory.untyped_storage().nbytes()
        assert sum(each.program.budget.total_bytes for each in group.transfers.values()) <= 256 << 20
        everything = sum(tensor.nbytes for tensor in weights.values())
        assert stats.servers[layerwise.url].wire_bytes == everything + 3 * 24


def test_many_whole_tensors_go_a_layer_at_a_time_too(serve, weights, monkeypatch):
    monkeypatch.setattr(instalments, "MOST_STAGED_BYTES", 100)
    server = serve(2, whole="up.weight")
    with affinec.connect_vllm(weights, server.url, timeout=20) as sync:
        sync.run()
    assert_serving(server, weights)
    assert list(map(len, server.models[0].loads)) == [1, 1, 1]


def test_servers_are_added_and_removed(serve, weights):
    first, second = serve(2), serve()
    with affinec.connect_vllm(weights, first.url, timeout=20) as sync:
        sync.run()
        sync.add(second.url)
        step(weights)
        sync.run()
        assert sync.servers == [first.url, second.url]
        sync.remove(first.url + "/")
        old = copy_of(weights)
        step(weights)
        sync.run()
        assert_serving(first, old)
        assert_serving(second, weights)
        assert (first.version, second.version, sync.servers) == ("2", "3", [second.url])
        with pytest.raises(affinec.AffinecError, match="already"):
            sync.add(second.url)
        with pytest.raises(affinec.AffinecError, match="not among the servers"):
            sync.remove(first.url)
        sync.remove(second.url)
        with pytest.raises(affinec.TransferError, match="no server is left"):
            sync.run()


def test_a_server_that_is_refused_leaves_the_others_in_step(serve, weights):
    server, other = serve(), serve(shapes=SHAPES | {"more.weight": (2,)})
    with affinec.connect_vllm(weights, server.url, timeout=20) as sync:
        with pytest.raises(affinec.InvalidMapError, match="does not run the trainer's model"):
            sync.add(other.url)
        assert sync.run().lost == () and sync.servers == [server.url]
    assert_serving(server, weights)


@pytest.mark.parametrize(
    "moment", ["before", "pause", "/start_weight_update", "/update_weights", "reload", "load", "repack", "resume"]
)
def test_a_server_that_fails_is_dropped_and_the_same_run_updates_the_others(serve, weights, moment):
    bad, good = serve(2, whole="conv.bias"), serve(2)
    with affinec.connect_vllm(weights, [bad.url, good.url], timeout=20) as sync:
        sync.run()
        step(weights)
        if moment == "before":
            bad.stop()
        elif hasattr(bad.models[0], f"on_{moment}"):
            setattr(bad.models[0], f"on_{moment}", fail)
        else:
            bad.hooks[moment] = fail
        with pytest.warns(RuntimeWarning, match=f"dropped the server {bad.url}: .*(out of memory|cannot reach)"):
            stats = sync.run()
        assert (stats.lost, sync.servers) == ((bad.url,), [good.url]) and stats.seconds < 10
        assert_serving(good, weights)
        if hasattr(bad.models[0], f"on_{moment}"):
            soon(lambda: bad.core.affinec_scheduler.supervisor._pausing_session is None)
            assert (bad.version, bad.paused) == ("1", True)
        else:
            soon(lambda: not bad.paused)
            assert bad.version == ("2" if moment == "resume" else "1")
        sync.remove(bad.url)
        assert sync.run().lost == () and sync.servers == [good.url]


def test_a_server_that_stalls_holds_up_no_other_and_can_be_added_again(serve, weights):
    stalling, good, goes_on = serve(), serve(), threading.Event()
    stalling.hooks["/update_weights"] = goes_on.wait
    with affinec.connect_vllm(weights, [good.url, stalling.url], timeout=3) as sync:
        with pytest.warns(RuntimeWarning, match="stalled"):
            stats = sync.run()
        assert stats.lost == (stalling.url,) and stats.servers[good.url].paused_seconds < stats.seconds - 1
        assert_serving(good, weights)
        goes_on.set()
        sync.add(stalling.url)
    assert_serving(stalling, weights)


def test_the_run_raises_if_no_server_is_left_and_another_trainer_repairs_it(serve, weights):
    server = serve(2)
    server.models[1].on_reload = fail
    with affinec.connect_vllm(weights, server.url, timeout=20) as sync:
        with pytest.warns(RuntimeWarning), pytest.raises(affinec.TransferError, match=r"left\n.*out of memory"):
            sync.run()
        assert server.paused and sync.servers == []
    with pytest.raises(ValueError, match="its weights are mixed"):
        server.core.call(server.core.resume_scheduler)
    with pytest.raises(RuntimeError, match="the weights are mixed"):
        server.weights()
    server.models[1].on_reload = lambda: None
    with pytest.warns(RuntimeWarning, match=f"{server.url} says that its weights are mixed"):
        sync = affinec.connect_vllm(weights, server.url, timeout=20)
    with sync:
        sync.run()
    assert_serving(server, weights)


def test_a_server_that_was_restarted_between_runs_joins_again(serve, weights):
    server = serve(2)
    with affinec.connect_vllm(weights, server.url, timeout=20) as sync:
        server.forget_trainer()
        soon(lambda: not sync._director.fleet.servers[server.url].is_joined)
        assert sync.run().lost == ()
    assert_serving(server, weights)


def test_a_fault_of_the_trainer_keeps_the_servers_paused_until_the_next_run(serve, weights, monkeypatch):
    server, run = serve(2), Transfer.run
    with affinec.connect_vllm(weights, server.url, timeout=20) as sync:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="out of memory"):
            patch.setattr(Transfer, "run", lambda self, **options: run(self, **options) if self.process else fail())
            sync.run()
        assert server.paused and sync.servers == [server.url]
        sync.run()
    assert_serving(server, weights)


def sharded_trainer():
    """Process 0 also runs the servers."""
    torch.manual_seed(0)
    whole = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    mesh = init_device_mesh("cpu", (2,))
    shards = {name: distribute_tensor(tensor, mesh, [Shard(-1)]) for name, tensor in whole.items()}
    servers = [] if dist.get_rank() else [MockServer(SHAPES, 2), MockServer(SHAPES, 1, layerwise=True)]
    urls = [server.url for server in servers] or [None, None]
    dist.broadcast_object_list(urls)
    with pytest.raises(affinec.AffinecError, match="were given different servers"):
        affinec.connect_vllm(shards, urls[dist.get_rank()], timeout=20)
    with affinec.connect_vllm(shards, urls, timeout=20) as sync:
        if servers:
            servers[0].models[1].on_reload = fail
        with pytest.warns(RuntimeWarning, match="out of memory"):
            stats = sync.run(verify=dist.get_rank() == 1)
        assert stats.checksums.keys() == whole.keys() and stats.servers[urls[1]].version == "1"
    if servers:
        assert_serving(servers[1], whole)
    return stats.lost == (urls[0],) and sync.servers == urls[1:]


def test_all_trainers_hear_of_a_lost_server():
    assert launch(sharded_trainer, 2) == [True, True]


def test_an_update_at_which_the_engine_raises_still_counts_as_mixed(serve, weights):
    server = serve()
    worker, update_weights = server.workers[0], server.workers[0].update_weights
    server.models[0].on_repack, worker.update_weights = fail, lambda update_info: update_weights(update_info) or fail()
    with (
        affinec.connect_vllm(weights, server.url, timeout=20) as sync,
        pytest.warns(RuntimeWarning, match="dropped"),
        pytest.raises(affinec.TransferError),
    ):
        sync.run()
    supervisor = server.core.affinec_scheduler.supervisor
    soon(lambda: supervisor._pausing_session is None)
    assert supervisor.is_mixed and server.paused


def test_the_program_follows_a_server_that_comes_back_with_other_workers(serve, weights):
    server = serve()
    with affinec.connect_vllm(weights, server.url, timeout=20) as sync:
        sync.remove(server.url)
        server._http.mock = serve(2)
        sync.add(server.url)
        assert len(sync.program.target.processes) == 2


def test_closing_frees_the_host_memory_on_both_ends(serve, weights):
    server = serve(2)
    with affinec.connect_vllm(weights, server.url, prefetch=True, timeout=20) as sync:
        sync.start().wait()
        sessions = server.sessions
        assert all(each._prefetched for each in sessions)
    soon(lambda: not any(each._prefetched for each in sessions))
    assert not sync._trainer.source and not sync._snapshot


def test_the_workers_are_never_called_beside_the_thread_that_watches_the_trainer(serve, weights):
    server, locked = serve(), []
    with affinec.connect_vllm(weights, server.url, timeout=20) as sync:
        executor, lock = server.core.model_executor, server.core.affinec_scheduler.supervisor.lock
        call = executor.collective_rpc
        executor.collective_rpc = lambda *args, **kwargs: locked.append(lock._is_owned()) or call(*args, **kwargs)
        sync.run()
    assert set(locked) == {True}
