"""What a run notices of its buffers: that they have moved, and that they were written."""

import collections
import gc
import random
import threading
import weakref

import pytest
import torch

import affinec
from affinec.cluster.threads import others_may_write
from affinec.cluster.torch_private import local_tensor
from affinec.errors import TransferError
from affinec.runtime import moves, tensor_structs
from affinec.runtime.bind.buffers import Side
from affinec.runtime.pipeline import Pipeline
from affinec.runtime.writes import WriteCounts


class Wrapper:
    """Holds its shard as a DTensor does."""

    __slots__ = ("_local_tensor", "_spec")

    def __init__(self, local):
        self._local_tensor = local


class WrapperWithoutSlots:
    __init__ = Wrapper.__init__


def program_for(names, dtype="f32"):
    tensors = "".join(f"tensor {name} : {dtype}[4, 4]\n" for name in names)
    buffers = "".join(f'"{name}" = {name}\n' for name in names)
    layouts = "".join(f"layout {name} on mesh(r = 1) {{\n{buffers}}}\n" for name in ("before", "after"))
    return affinec.compile(affinec.parse(f"{tensors}{layouts}reshard before -> after"))


def source_of(given):
    return Side(program_for(given), 0, "source", given)


def weight():
    return torch.zeros(20)[:16].view(4, 4).data


@pytest.fixture(params=["from the structs", "by asking torch"])
def either_way(request, monkeypatch):
    if request.param == "by asking torch":
        monkeypatch.setattr(tensor_structs, "_FORM_STARTS", ())
    tensor_structs.find_form_start.cache_clear()
    yield
    tensor_structs.find_form_start.cache_clear()


CHANGES = {
    "new data": lambda w: setattr(w, "data", w.clone()),
    "dtype": lambda w: setattr(w, "data", w.view(torch.int32)),
    "fewer rows": lambda w: setattr(w, "data", w[:2]),
    "strides": lambda w: w.t_(),
    "axes": lambda w: w.unsqueeze_(0),
    "offset": lambda w: w.as_strided_(w.shape, w.stride(), 1),
    "negated": lambda w: torch._C._set_neg(w, True),
    "freed": lambda w: w.untyped_storage().resize_(0),
    "shared": lambda w: w.share_memory_(),
    "swapped": lambda w: torch.utils.swap_tensors(w, w.clone()),
    "other storage": lambda w: w.set_(w.clone()),
    "grown storage": lambda w: w.untyped_storage().resize_(1 << 20),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_change_of_a_buffer_is_seen_again_and_again(either_way, change):
    given = {"v": weight(), "w": weight()}
    side = source_of(given)
    assert side.moved() is None
    CHANGES[change](given["w"])
    assert [side.moved(), side.moved()] == ["w", "w"]


@pytest.mark.parametrize(
    "value", [None, 3, torch.zeros(4, 4).to_sparse(), torch.zeros(4, 4, device="meta")], ids=range(4)
)
def test_a_value_with_no_memory_has_moved(either_way, value):
    given = {"w": weight()}
    side = source_of(given)
    given["w"] = value
    assert side.moved() == "w"


def test_a_conjugate_view_has_moved_and_is_refused(either_way):
    program = program_for("w", "c64")
    given = {"w": torch.ones(4, 4, dtype=torch.complex64)}
    side = Side(program, 0, "source", given)
    given["w"] = given["w"].conj()
    assert side.moved() == "w"
    with pytest.raises(TransferError, match="conjugate view"):
        Side(program, 0, "source", given)


@pytest.mark.parametrize("wrapper", [Wrapper, WrapperWithoutSlots])
def test_a_new_shard_in_the_same_wrapper_is_seen(either_way, wrapper):
    value = wrapper(weight())
    side = source_of({"v": weight(), "w": value})
    assert side.moved() is None
    value._local_tensor = value._local_tensor.detach()
    assert side.moved() is None
    value._local_tensor.t_()
    assert side.moved() == "w"
    value._local_tensor = weight()
    assert side.moved() == "w"


def test_one_tensor_under_two_names_is_watched_under_both():
    given = dict.fromkeys("vw", weight())
    side = source_of(given)
    assert side.moved() is None
    given["w"] = given["w"].t()
    assert side.moved() == "w"


def test_all_that_moved_are_named_among_many():
    given = {f"w{number}": weight() for number in range(300)}
    side, names = source_of(given), ["w0", "w127", "w128", "w299"]
    for name in names:
        given[name].t_()
    assert [buffer.name for _, buffer in side.moved_buffers()] == names


def test_buffers_are_compared_one_by_one_only_after_a_change(monkeypatch):
    given, compared, compare = {"w": weight()}, [], moves._is_as_bound
    side = source_of(given)
    monkeypatch.setattr(moves, "_is_as_bound", lambda *args: compared.append(1) or compare(*args))
    given["w"].add_(1)
    assert (side.moved(), compared) == (None, [])
    given["w"] = given["w"].detach().requires_grad_()
    assert side.moved() is None
    given["w"] = torch.nn.Parameter(given["w"])
    assert [side.moved(), side.moved()] == [None, None]
    assert compared
    compared.clear()
    assert (side.moved(), compared) == (None, [])
    with torch.inference_mode():
        assert side.moved() is None
        given["w"] = given["w"].t()
        assert side.moved() == "w"


def test_this_torch_has_the_structs_that_are_expected():
    """Otherwise all is still right, but each run is slower."""
    assert tensor_structs.structs_fit()


def test_a_change_that_comes_back_under_another_class_is_seen(either_way):
    given = {"w": (w := weight())}
    side, found = source_of(given), []
    for given["w"] in (w.t(), torch.nn.Parameter(w), torch.nn.Parameter(w.t()), w, w.t()):
        found.append(side.moved())
    assert found == ["w", None, "w", None, "w"]


def test_a_change_is_seen_in_a_tensor_with_many_axes(either_way):
    w = torch.zeros([2] * 7)
    watch = moves.MoveWatch(["w"], [w], [w])
    assert list(watch.moved({"w": w})) == []
    assert list(watch.moved({"w": w.transpose_(5, 6)})) == [0]


def test_a_target_that_is_copied_on_write_leaves_its_clone_alone(either_way):
    target = {"w": weight()}
    with affinec.prepare(program_for("w"), {"w": weight() + 1}, target) as transfer:
        clone = torch._lazy_clone(target["w"])
        with pytest.raises(TransferError, match="`w` has moved"):
            transfer.run()
    assert not clone.any()


def test_a_second_copy_on_write_is_seen_after_the_first_has_ended(either_way):
    """The second one's bookkeeping is often at the very address of the first one's."""
    for _ in range(20):
        side = source_of(given := {"w": weight()})
        torch._lazy_clone(given["w"])
        assert side.moved() is None
        clone = torch._lazy_clone(given["w"])
        assert side.moved() == "w"
        del clone


def test_a_change_while_another_thread_compares_is_not_lost(monkeypatch):
    side, compare = source_of(given := {"w": weight()}), moves._is_as_bound
    given["w"] = torch.nn.Parameter(given["w"])
    side.moved()
    other = threading.Thread(target=side.moved)

    def compare_then_change(*arguments):
        monkeypatch.undo()
        same = compare(*arguments)
        given["w"].data = weight()
        other.start()
        other.join(0.1)
        return same

    monkeypatch.setattr(moves, "_is_as_bound", compare_then_change)
    assert side.moved() is None
    other.join()
    assert side.moved() == "w"


def test_a_proxy_that_is_prepared_stands_for_its_tensor(either_way):
    w, target = weight() + 1, {"w": weight()}
    with affinec.prepare(program_for("w"), {"w": weakref.proxy(w)}, target) as transfer:
        transfer.start().wait()
        assert torch.equal(target["w"], w)
        w.t_()
        with pytest.raises(TransferError, match="`w` has moved"):
            transfer.run()


def test_a_proxy_that_replaces_a_bound_tensor_counts_as_a_move(either_way):
    side = source_of(given := {"w": (w := weight())})
    given["w"] = weakref.proxy(w)
    assert [side.moved(), side.moved()] == ["w", "w"]


@pytest.mark.parametrize("wrapper", [Wrapper, WrapperWithoutSlots])
def test_a_wrapper_that_is_no_tensor_has_only_its_shards_counter(either_way, wrapper):
    assert WriteCounts(source_of({"w": wrapper(weight().add_(1))})).counts().tolist() == [1]


def test_the_memory_that_is_written_has_its_counter_raised():
    target = {"w": (first := weight())}
    with affinec.prepare(program_for("w"), {"w": weight()}, target) as transfer:
        target["w"] = first.detach()
        torch.utils.swap_tensors(first, weight())
        transfer.run()
    assert target["w"]._version > 0 and first._version == 0


def test_an_alias_in_the_place_of_a_target_has_its_counter_raised_too():
    target = {"w": (first := weight())}
    with affinec.prepare(program_for("w"), {"w": weight()}, target) as transfer:
        target["w"] = first.data
        transfer.run()
    assert (target["w"]._version, first._version) == (1, 1)


def test_a_stand_in_that_shares_the_sources_counter_is_no_write_to_the_source():
    target = {"w": (w := weight()).data}
    with affinec.prepare(program_for("w"), {"w": w}, target) as transfer:
        transfer.start().wait()
        target["w"] = w
        transfer.start().wait()
    assert w._version == 1


def test_a_cycle_through_a_buffer_is_collected():
    w = torch.nn.Parameter(weight())
    w.side = source_of({"w": w})
    w.side.moved()
    w.writes, alive = WriteCounts(w.side), weakref.ref(w)
    del w
    gc.collect()
    assert alive() is None


class Redirecting(dict):
    other = None

    def get(self, name):
        return super().get(name) if self.other is None else self.other


def test_a_dict_that_gives_other_values_than_it_stores_is_asked_each_time():
    side = source_of(given := Redirecting(w=weight()))
    assert side.moved() is None
    given.other = weight()
    assert side.moved() == "w"


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict])
@pytest.mark.parametrize("seed", range(4))
def test_random_changes_are_seen_as_by_comparing_each_buffer(kind, seed):
    rng, names = random.Random(seed), list("abcde")
    bound = {name: weight() for name in names}
    given = kind({name: Wrapper(w.detach()) if name < "c" else w.detach() for name, w in bound.items()})
    side = source_of(given)
    views = [torch.Tensor.detach, torch.nn.Parameter, torch.Tensor.t, torch.Tensor.clone, lambda w: w[:2]]
    for _ in range(300):
        name = rng.choice(names)
        new, action = (
            rng.choice(views)(bound[name]).detach() if rng.random() < 0.5 else bound[name].data,
            rng.randrange(5),
        )
        if action == 0:
            given.pop(name, None)
        elif action == 1 or name not in given:
            given[name] = Wrapper(new) if name < "c" else rng.choice(views[:2])(new)
        elif action == 2:
            local_tensor(given[name]).data = new
        elif action == 3 and name < "c":
            given[name]._local_tensor = new
        now = {name: local_tensor(given.get(name)) for name in names}
        expected = [name for name, w in now.items() if w is None or not w.is_set_to(bound[name])]
        assert [buffer.name for _, buffer in side.moved_buffers()] == expected


def test_write_counts_are_torchs(either_way):
    with torch.inference_mode():
        uncounted = weight()
    tensors = [weight(), uncounted, (w := weight().add_(1).add_(1)), w[0], w.data]
    counts = tensor_structs.write_counts(tensor_structs.Objects(tensors))
    assert counts.tolist() == [0, 0, 2, 2, 0]


def test_writes_are_counted_but_for_the_transfers_own():
    w = weight()
    writes = WriteCounts(source_of({"v": weight(), "w": w}))
    before = writes.counts()
    with writes.own_write():
        w.add_(1)
    assert writes.buffers_between(before, writes.counts()) == []
    w[0].add_(1)
    assert writes.buffers_between(before, writes.counts()) == [1]


@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_an_optimizers_step_is_a_write_to_what_it_trains(kind):
    parameters = {name: torch.nn.Parameter(weight()) for name in ("frozen", "trained", "other")}
    parameters["trained"].grad = parameters["other"].grad = torch.ones(4, 4)
    writes = WriteCounts(source_of({name: parameter.detach() for name, parameter in parameters.items()}))
    optimizer = torch.optim.AdamW([parameters["frozen"], parameters["trained"]], **kind)
    for _ in range(2):
        before = writes.counts()
        optimizer.step()
        assert writes.buffers_between(before, writes.counts()) == [1]


def test_a_write_by_another_thread_during_a_blocking_run_is_an_error(monkeypatch):
    source, running, run = {"w": weight()}, threading.Event(), Pipeline.run
    trainer = threading.Thread(target=lambda: running.wait(30) and source["w"].add_(1))
    monkeypatch.setattr(Pipeline, "run", lambda *args: running.set() or trainer.join() or run(*args))
    with affinec.prepare(program_for("w"), source, {"w": weight()}) as transfer:
        trainer.start()
        with pytest.raises(TransferError, match="source buffer `w` was written during the run"):
            transfer.run()


@pytest.mark.parametrize(
    "name, may_write", [("affinec-gloo", False), ("affinec-run", True), ("affinec-telemetry", True), ("Thread-1", True)]
)
def test_which_threads_may_write(monkeypatch, name, may_write):
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread(), threading.Thread(name=name)])
    assert others_may_write() == may_write


def test_a_step_counts_with_a_closure_and_not_for_a_run_that_its_hook_starts():
    parameter, seen = torch.nn.Parameter(weight()), []
    writes, optimizer = WriteCounts(source_of({"w": parameter})), torch.optim.AdamW([parameter], fused=True)
    optimizer.register_step_post_hook(lambda *_: seen.append(writes.counts()))
    before = writes.counts()
    optimizer.step(lambda: parameter.sum().backward())
    assert before.tolist() != seen[0].tolist() == writes.counts().tolist()
