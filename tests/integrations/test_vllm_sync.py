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
from affinec.integrations.vllm import instalments
from affinec.runtime.transfer import Transfer
from tests.integrations.conftest import SHAPES
from tests.integrations.mock_vllm import MockServer
from tests.launch import launch

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def step(weights):
    for tensor in weights.values():
        tensor.add_(1)


def assert_serving(server, weights):
    torch.testing.assert_close(server.weights(), weights, rtol=0, atol=0)
    assert not server.paused


def fail():
    raise RuntimeError("out of memory")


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
    assert not any(receiver._joined for server in servers for receiver in server.receivers)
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
from tests.integrations.conftest import SHAPES
from tests.integrations.mock_vllm import MockServer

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
        (transfer,) = server.receivers[0]._joined[0]._transfers.values()
        assert not transfer.shares_memory
    assert_serving(server, weights)
    assert len(windows) == 1


def test_with_no_plan_all_goes_whole_a_layer_at_a_time(serve, weights):
    plain, layerwise = serve(), serve(2, why_no_plan="it reloads layerwise")
    with pytest.warns(RuntimeWarning, match="goes whole .* a layer at a time.*: it reloads layerwise"):
        sync = affinec.connect_vllm(weights, [plain.url, layerwise.url], timeout=20)
    with sync:
        for _ in range(2):
            step(weights)
            stats = sync.run(verify=True)
            assert_serving(plain, weights)
            assert_serving(layerwise, weights)
        assert stats.checksums.keys() == weights.keys()
        layers = [[f"layers.{n}.up.weight", f"layers.{n}.conv.bias"] for n in range(3)]
        assert list(map(list, layerwise.models[1].last_loads)) == [["embed.weight"], *layers, ["lm_head.weight"]]
        group, party = layerwise.receivers[1]._joined
        assert len(group._transfers) == 4, "the plain server's, the embedding's, one for all layers, and the head's"
        memory = {each.untyped_storage().data_ptr(): each for whole in party._whole.values() for each in whole.values()}
        assert len(memory) == 1 and memory.popitem()[1].untyped_storage().nbytes() <= 256 + 24
        assert sum(each.program.budget.total_bytes for each in group._transfers.values()) <= 256 << 20
        assert sync.program.schedule(3).received_bytes == sum(tensor.nbytes for tensor in weights.values())


def test_many_whole_tensors_go_a_layer_at_a_time_too(serve, weights, monkeypatch):
    monkeypatch.setattr(instalments, "MOST_WHOLE_BYTES", 100)
    server = serve(2, whole="up.weight")
    with affinec.connect_vllm(weights, server.url, timeout=20) as sync:
        sync.run()
    assert_serving(server, weights)
    assert list(map(len, server.models[0].last_loads)) == [1, 1, 1]


def test_servers_are_added_and_removed(serve, weights):
    first, second = serve(2), serve()
    with affinec.connect_vllm(weights, first.url, timeout=20) as sync:
        sync.run()
        sync.add(second.url)
        step(weights)
        sync.run()
        assert sync.servers == [first.url, second.url]
        sync.remove(first.url + "/")
        old = {name: tensor.clone() for name, tensor in weights.items()}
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
    "moment", ["before", "/pause", "/start_weight_update", "/update_weights", "reload", "load", "/finish_weight_update"]
)
def test_a_server_that_fails_is_dropped_and_the_same_run_updates_the_others(serve, weights, moment):
    bad, good = serve(2, whole="conv.bias"), serve(2)
    with affinec.connect_vllm(weights, [bad.url, good.url], timeout=20) as sync:
        sync.run()
        step(weights)
        if moment == "before":
            bad.stop()
        elif moment.startswith("/"):
            bad.hooks[moment] = fail
        else:
            setattr(bad.models[0], f"on_{moment}", fail)
        with pytest.warns(RuntimeWarning, match=f"dropped the vLLM server {bad.url}: .*(out of memory|cannot reach)"):
            stats = sync.run()
        assert (stats.lost, sync.servers) == ((bad.url,), [good.url]) and stats.seconds < 10
        assert_serving(good, weights)
        assert (bad.version, bad.paused) == ("1", moment not in ("before", "/pause"))
        sync.remove(bad.url)
        assert sync.run().lost == () and sync.servers == [good.url]


def test_a_server_that_stalls_stays_paused_until_it_is_added_again(serve, weights):
    stalling, good, goes_on = serve(), serve(), threading.Event()
    stalling.hooks["/update_weights"] = goes_on.wait
    with affinec.connect_vllm(weights, [good.url, stalling.url], timeout=2) as sync:
        with pytest.warns(RuntimeWarning, match="stalled"):
            assert sync.run().lost == (stalling.url,)
        assert_serving(good, weights)
        goes_on.set()
        sync.add(stalling.url)
        assert stalling.paused and stalling.version == "default"
        sync.run()
    assert_serving(stalling, weights)


def test_the_run_raises_if_no_server_is_left_and_another_trainer_repairs_it(serve, weights):
    server = serve(2)
    server.models[1].on_reload = fail
    with affinec.connect_vllm(weights, server.url, timeout=20) as sync:
        with pytest.warns(RuntimeWarning), pytest.raises(affinec.TransferError, match=r"left\n.*out of memory"):
            sync.run()
        assert server.paused and sync.servers == []
    with pytest.raises(affinec.TransferError, match="weights are incomplete"):
        server.receivers[0].finish()
    server.models[1].on_reload = lambda: None
    with affinec.connect_vllm(weights, server.url, timeout=20) as sync:
        sync.run()
    assert_serving(server, weights)


def test_a_server_that_was_restarted_between_runs_joins_again(serve, weights):
    server = serve(2)
    with affinec.connect_vllm(weights, server.url, timeout=20) as sync:
        server.forget_trainer()
        assert sync.run().lost == ()
    assert_serving(server, weights)


def test_closing_an_old_sync_leaves_the_new_one_alone(serve, weights):
    server = serve()
    old = affinec.connect_vllm(lambda: weights, server.url, timeout=20)
    with affinec.connect_vllm(lambda: weights, server.url, timeout=20) as new:
        old.close()
        program = new.program
        new.run()
        assert new.program is program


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
    servers = [] if dist.get_rank() else [MockServer(SHAPES, 2), MockServer(SHAPES, 1, why_no_plan="none")]
    urls = [server.url for server in servers] or [None, None]
    dist.broadcast_object_list(urls)
    with pytest.raises(affinec.AffinecError, match="were given different servers"):
        affinec.connect_vllm(shards, urls[dist.get_rank()], timeout=20)
    with pytest.warns(RuntimeWarning, match="goes whole"):
        sync = affinec.connect_vllm(shards, urls, timeout=20)
    with sync:
        if servers:
            servers[0].models[1].on_reload = fail
        with pytest.warns(RuntimeWarning, match="out of memory"):
            stats = sync.run(verify=dist.get_rank() == 1)
        assert stats.checksums.keys() == whole.keys()
    if servers:
        assert_serving(servers[1], whole)
    return stats.lost == (urls[0],) and sync.servers == urls[1:]


def test_all_trainers_hear_of_a_lost_server():
    assert launch(sharded_trainer, 2) == [True, True]
