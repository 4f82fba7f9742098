"""Asynchronous training: each server on its own, prefetching, started runs, and what can be seen of them."""

import json
import logging
import threading
import time
from functools import partial

import pytest
import torch

import affinec
from affinec.cluster import host
from affinec.cluster.threads import in_thread
from affinec.sync import groups, stats, update
from tests.sync.conftest import assert_serving, copy_of, fail, soon, step

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

either_way = pytest.mark.parametrize("prefetch", [False, True])


def connect(weights, servers, **options):
    return affinec.connect_vllm(weights, [server.url for server in servers], **{"timeout": 20} | options)


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(groups, "_PATIENCE", 1.0)
    monkeypatch.setattr(update, "_GRACE", 0.5)


@either_way
def test_a_long_request_holds_up_no_other_server_and_is_no_fault(serve, weights, prefetch, caplog, monkeypatch):
    monkeypatch.setattr(stats, "_TELL_AFTER", 1.0)
    busy, idle = serve(), serve(2)
    with connect(weights, [busy, idle], prefetch=prefetch, timeout=2) as sync:
        busy.set_requests(1)
        handle = sync.start()
        soon(lambda: idle.version == "1" and not idle.paused)
        time.sleep(2.2)
        assert busy.paused and not handle.done()
        busy.set_requests(0)
        result = handle.wait()
    assert result.lost == () and result.servers[busy.url].drain_seconds > 2 > result.servers[idle.url].drain_seconds
    assert f"waiting for {busy.url} to finish its requests" in caplog.text
    assert_serving(busy, weights)


def test_drain_aborts_what_is_left(serve, weights):
    server = serve()
    server.set_requests(3)
    with connect(weights, [server], drain=0.3) as sync:
        assert sync.run().servers[server.url].drain_seconds >= 0.3
    assert server.core.aborted == 3
    assert_serving(server, weights)


@either_way
@pytest.mark.parametrize("rolling", [1, 2])
def test_rolling_bounds_how_many_are_paused(serve, weights, prefetch, rolling):
    servers = [serve() for _ in range(5)]
    for server in servers:
        server.models[0].on_repack = lambda: time.sleep(0.05)
    with connect(weights, servers, prefetch=prefetch, rolling=rolling) as sync:
        sync.run()
    pauses = [pause for server in servers for pause in server.core.pauses]
    assert max(sum(start <= moment < end for start, end in pauses) for moment, _ in pauses) == rolling
    for server in servers:
        assert_serving(server, weights)


@either_way
def test_servers_that_are_updated_together_relay_to_each_other(serve, prefetch):
    weights = {"w": torch.zeros(1024, 2048)}
    servers, topology = [serve(shapes={"w": (1024, 2048)}) for _ in range(4)], affinec.Topology(processes_per_node=1)
    once = sum(tensor.nbytes for tensor in weights.values())
    with connect(weights, servers, prefetch=prefetch, topology=topology) as sync:
        everyone = sync.run()
        assert everyone.sent_bytes == sync.program.schedule(0).sent_bytes < 4 * once
        assert [each.wire_bytes for each in everyone.servers.values()] == [once] * 4
        old = copy_of(weights)
        step(weights)
        some = sync.run(servers=[server.url for server in servers[1:]])
        assert some.sent_bytes < 3 * once and list(some.servers) == sync.servers[1:]
        assert list(sync.versions().values()) == ["1", "2", "2", "2"] and len(servers[0].core.pauses) == 1
        with pytest.raises(affinec.AffinecError, match="not among the servers"):
            sync.run(servers=["http://127.0.0.1:1"])
    assert_serving(servers[0], old)
    assert_serving(servers[3], weights)


@either_way
def test_a_joiner_is_filled_at_once_and_alone(serve, weights, prefetch):
    first, second, third = serve(), serve(2), serve()
    with connect(weights, [first], prefetch=prefetch) as sync:
        sync.run()
        step(weights)
        sync.add(second.url)
        sync.add(third.url, version=7)
        assert_serving(second, weights)
        assert list(sync.versions().values()) == ["1", "1+", "7"] and len(first.core.pauses) == 1
        with pytest.raises(affinec.AffinecError, match="verify"):
            sync.run(8)
        assert sync.run().version == "8"


def test_a_silent_server_is_left_behind_by_those_it_shares_a_transfer_with(serve, weights):
    silent, good, goes_on = serve(), serve(), threading.Event()
    with connect(weights, [silent, good]) as sync:

        def fall_silent():
            silent.sessions[0]._control._send_heartbeats = lambda: None
            goes_on.wait()

        silent.models[0].on_reload = fall_silent
        handle = sync.start()
        soon(lambda: good.version == "1" and not good.paused)
        goes_on.set()
        assert handle.wait().lost == ()
    assert_serving(silent, weights)


def test_a_prefetch_comes_before_the_pause_and_is_checked(serve, weights, monkeypatch):
    server = serve(2, whole="conv.bias")
    with connect(weights, [server], prefetch=True) as sync:
        result = sync.run()
        ends = {phase.name: phase.end for phase in result.phases}
        assert ends["transfer"] <= ends["drain"] and result.checksums.keys() == weights.keys()
        old = copy_of(weights)
        weights["embed.weight"].add_(1)
        monkeypatch.setattr(affinec.runtime.pipeline.Pipeline, "run", lambda *_: (0, 0, 0))
        with pytest.warns(RuntimeWarning), pytest.raises(affinec.TransferError, match=r"values of `embed\.weight`"):
            sync.run()
    assert len(server.core.pauses) == 1
    assert_serving(server, old)


def test_a_prefetch_is_refused_where_the_host_lacks_the_memory(serve, weights, monkeypatch):
    assert host.available_memory() > 1 << 20
    monkeypatch.setattr(host, "available_memory", lambda: 3000)
    connect(weights, [serve()], prefetch=True).close()
    with pytest.raises(affinec.LimitError, match="need at least 4,096 bytes of its memory, and 3,000 are available"):
        connect(weights, [serve(), serve()], prefetch=True)


def test_workers_that_take_turns_always_prefetch(serve, weights):
    server = serve(takes_turns=True)
    with connect(weights, [server]) as sync:
        sync.run()
        assert server.sessions[0]._prefetched.keys() == weights.keys()
    assert_serving(server, weights)


@either_way
def test_training_goes_on_after_start(serve, weights, prefetch):
    server, goes_on = serve(2), threading.Event()
    with connect(weights, [server], prefetch=prefetch, delta=True) as sync:
        sync.run()
        server.hooks["pause"] = goes_on.wait
        step(weights)
        started, handle = copy_of(weights), sync.start()
        step(weights)
        with pytest.raises(affinec.TransferError, match="still under way"):
            handle.wait(0.05)
        goes_on.set()
        assert handle.wait().version == "2"
        assert_serving(server, started)
        sync.start()
        assert sync.run().version == "4"
    assert_serving(server, weights)


def test_the_next_call_raises_the_error_of_a_run_that_nobody_waited_for(serve, weights):
    server = serve()
    with connect(weights, [server]) as sync:
        server.hooks["pause"] = fail
        sync.start()
        with pytest.warns(RuntimeWarning, match="dropped"), pytest.raises(affinec.TransferError, match="out of memory"):
            sync.versions()


def test_one_trainer_holds_a_server_and_versions_go_on(serve, weights):
    server, newer = serve(2), {name: tensor + 1 for name, tensor in weights.items()}
    with connect(weights, [server]) as first:
        first.run(version=41)
        with pytest.raises(affinec.TransferError, match=r"held by another trainer, process \d+ on .*\n.*take_over"):
            connect(newer, [server])
        assert first.run().version == "42"
        with connect(newer, [server], take_over=True) as second:
            assert second.run().version == "43"
        with pytest.warns(RuntimeWarning), pytest.raises(affinec.TransferError, match="was taken over by process"):
            first.run()
    assert_serving(server, newer)


@pytest.mark.parametrize("moment", ["pause", "/start_weight_update", "/finish_weight_update", "resume"])
def test_a_server_whose_trainer_has_gone_answers_again_by_itself(serve, weights, moment):
    server, gone, over = serve(2), threading.Event(), threading.Event()
    with connect(weights, [server]) as sync:
        sync.run()
        old = copy_of(weights)
        step(weights)

        def cut_off():
            gone.set()
            over.wait()
            fail()

        server.hooks[moment] = cut_off
        running = in_thread(sync.run, "trainer")
        assert gone.wait(20)
        sync._interrupt()
        soon(lambda: not server.paused)
        over.set()
        assert running.exception()
    has_new = moment in ("/finish_weight_update", "resume")
    assert server.version == ("2" if has_new else "1") and not any(each.updating for each in server.workers)
    assert_serving(server, weights if has_new else old)


@either_way
def test_a_server_is_left_as_it_was_found(serve, weights, prefetch):
    paused, awake = serve(), serve()
    paused.core.call(paused.core.pause_scheduler, "keep", False)
    sleeping = paused.core.model_executor.sleeping_tags
    with connect(weights, [paused, awake], prefetch=prefetch) as sync:
        sleeping.update(["weights", "kv_cache"])
        with pytest.raises(affinec.TransferError, match=f"{paused.url} has its weights asleep"):
            sync.run()
        assert not paused.models[0].reloads and len(sync.servers) == 2
        for tag in ("weights", "kv_cache"):
            sleeping.remove(tag)
            paused.core.cache_is_stale = True
            step(weights)
            sync.run()
            assert paused.paused and not paused.core.cache_is_stale and not awake.paused
    paused.core.call(paused.core.resume_scheduler)
    assert_serving(paused, weights)


@pytest.mark.parametrize("drain", [None, 0.3])
def test_requests_that_outlast_its_users_pause_are_drained_too(serve, weights, drain):
    server = serve()
    server.set_requests(1)
    in_thread(lambda: server.core.call(server.core.pause_scheduler, "wait", False), "user")
    soon(lambda: server.paused)
    with connect(weights, [server], drain=drain) as sync:
        handle = sync.start()
        if drain is None:
            soon(lambda: server.sessions[0].is_pausing)
            time.sleep(0.3)
            assert not server.models[0].reloads
            server.set_requests(0)
        handle.wait()
    assert server.paused and server.version == "1" and server.core.aborted == bool(drain)


def test_a_pause_is_completed_before_the_supervisor_may_undo_it(serve, weights):
    server, order = serve(), []
    connect(weights, [server]).close()
    server.set_requests(1)
    server.core._idle_state_callbacks.append(lambda _: order.append("pause"))
    server.core.affinec_scheduler.when_drained(lambda: order.append("supervisor"))
    server.set_requests(0)
    soon(lambda: len(order) == 2)
    assert order == ["pause", "supervisor"]


@either_way
def test_weights_that_fall_asleep_during_the_drain_are_not_written(serve, weights, prefetch):
    server = serve()
    sleeping = server.core.model_executor.sleeping_tags
    with connect(weights, [server], prefetch=prefetch) as sync:
        server.hooks["/start_weight_update"] = lambda: sleeping.add("weights")
        with pytest.raises(affinec.TransferError, match="has its weights asleep"):
            sync.run()
        assert server.paused and not server.models[0].reloads and not server.workers[0].updating
        server.hooks.clear()
        sleeping.clear()
        server.core.call(server.core.resume_scheduler)  # as waking does
        sync.run()
    assert_serving(server, weights)


def test_a_replica_that_sleeps_leaves_no_other_paused(serve, weights):
    asleep, awake = serve(), serve(place=(1, 0))

    class Replicas:
        def collective_rpc(self, method, kwargs):
            calls = [in_thread(partial(each.collective_rpc, method, kwargs), "replica") for each in (awake, asleep)]
            return [call.result() for call in calls]

    with affinec.connect_vllm(weights, [Replicas()], timeout=20) as sync:
        asleep.core.model_executor.sleeping_tags.add("weights")
        with pytest.raises(affinec.TransferError, match="has its weights asleep"):
            sync.run()
        soon(lambda: not awake.paused)
        asleep.core.model_executor.sleeping_tags.clear()
        assert sync.run().lost == ()
    assert_serving(asleep, weights)
    assert_serving(awake, weights)


def test_a_trainer_that_goes_during_the_drain_is_not_waited_for(serve, weights):
    server = serve()
    with connect(weights, [server]) as sync:
        server.set_requests(1)
        running = in_thread(sync.run, "trainer")
        soon(lambda: server.paused)
        sync._interrupt()
        soon(lambda: not server.paused)
        server.set_requests(0)
        assert running.exception() and server.core.aborted == 0


def test_a_pause_that_its_user_makes_during_an_update_stays(serve, weights):
    server = serve()
    server.hooks["/update_weights"] = lambda: server.core.call(server.core.pause_scheduler, "keep", False)
    with connect(weights, [server]) as sync:
        sync.run()
        assert server.paused
        server.hooks.clear()
        server.core.call(server.core.resume_scheduler)
        sync.run()
    assert_serving(server, weights)


def test_an_update_can_be_seen(serve, weights, caplog, tmp_path):
    servers = serve(), serve(2)
    with caplog.at_level(logging.INFO, "affinec"), connect(weights, servers) as sync:
        result = sync.run()
    (line,) = [record.getMessage() for record in caplog.records if record.name == "affinec"]
    assert line.startswith("version 1: ") and all(f"{server.url} drained in" in line for server in servers)
    assert all(0 < each.transfer_seconds < each.paused_seconds < result.seconds for each in result.servers.values())
    result.save_trace(tmp_path / "sync.json")
    events = json.loads((tmp_path / "sync.json").read_text())["traceEvents"]
    assert {event["args"]["name"] for event in events if event["ph"] == "M"} == set(sync.servers)
    assert {"drain", "transfer", "reload", "paused"} <= {event["name"] for event in events if event["ph"] == "X"}


def test_an_engine_in_this_process_is_a_server_like_any_other(serve, weights):
    engine, other = serve(2), serve()
    with affinec.connect_vllm(weights, [engine, other.url], timeout=20) as sync:
        assert sync.start().done(), "its user may call it as soon as `start` returns"
        assert sync.versions() == {engine: "1", other.url: "1"} and list(sync.run(servers=[engine]).servers) == [engine]
        sync.remove(engine)
        assert sync.servers == [other.url]
    assert_serving(engine, weights)


@pytest.mark.parametrize("allow_untested", [False, True])
def test_the_first_update_of_a_later_release_is_checked_against_its_loader(serve, weights, allow_untested):
    right, wrong = serve(is_tested=False), serve(is_tested=False)
    model = wrong.models[0]
    model.on_repack = lambda: model.loads or model.parameters["layers.2.up.weight"].mul_(2)  # its loader would undo it
    with connect(weights, [right, wrong], allow_untested=allow_untested, prefetch=True) as sync:
        if allow_untested:
            sync.run()
        else:
            with pytest.warns(RuntimeWarning, match="`layers.2.up.weight` differ from what the engine's own loader"):
                sync.run()
            assert wrong.paused
        sync.run()
    assert right.models[0].reloads == (2 if allow_untested else 3)
    assert_serving(right, weights)


def test_a_frozen_part_is_left_out_and_not_repacked_again(serve, weights):
    server, trained = serve(2), {name: tensor + 1 for name, tensor in weights.items()}
    with connect(weights, [server]) as sync:
        sync.run()
    with connect(trained, [server], ignore=["layers.1.*"]) as sync:
        sync.run()
    assert_serving(server, trained | {name: each for name, each in weights.items() if name.startswith("layers.1.")})
    server.models[0].why_not_frozen = lambda name: "the server was started with dummy weights"
    with pytest.raises(affinec.InvalidMapError, match=r"`embed\.weight` cannot be left out, as the server was started"):
        connect(trained, [server], ignore=["embed.*"])


def test_a_pattern_that_leaves_nothing_out_is_named(serve, weights):
    trained = {name: tensor for name, tensor in weights.items() if not name.startswith("layers.1.")}
    with pytest.warns(RuntimeWarning) as told:
        connect(trained | {"v.weight": torch.ones(1)}, [serve()], ignore=["v.*", "layers.1.*", "lm_head"]).close()
    assert [str(each.message).partition(" matches")[0] for each in told] == ["`lm_head` of `ignore`"]


def test_a_server_is_repaired_by_a_trainer_that_freezes_another_part(serve, weights):
    def run(*ignore):
        with pytest.warns(RuntimeWarning), connect(weights, [server], ignore=ignore) as sync:
            sync.run()

    server = serve()
    server.models[0].on_reload = fail
    with pytest.raises(affinec.TransferError, match="out of memory"):
        run("layers.1.*")
    server.models[0].on_reload = lambda: None
    with pytest.raises(affinec.TransferError, match=r"`layers\.2\.up\.weight` cannot be left out, as an update"):
        run("layers.2.*")
    assert server.paused
    run()
    assert_serving(server, weights)
