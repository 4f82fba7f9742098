"""Deltas and snapshots across real processes. The reference is a plain transfer of the same sources."""

import random
import tempfile
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import affinec
from affinec import StagingBudget, TransferError
from affinec.analysis.deltas import snapshot_bytes
from affinec.cluster import host
from affinec.cluster.faults import Fault
from affinec.layouts.dsl.reference import Reference
from affinec.runtime import wiring
from affinec.runtime.delta import snapshot
from affinec.runtime.delta.messages import Slots
from affinec.runtime.transports import peer_arena
from affinec.trial.run import filled
from tests.launch import launch
from tests.random_specs import random_spec
from tests.support import POISON, counts, random_options, rank_at, scattered, slow_network

SIZE = 4


def bits(tensor):
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


class Job:
    """One process's part of a transfer, beside a plain one that fills other targets from the same sources."""

    def __init__(self, text, transport="gloo", delta=True, scatter=None, options=None, **compiling):
        self.program = program = affinec.compile(affinec.parse(text), **compiling)
        rank, self.rank = (rank_at(side, dist.get_rank()) for side in (program.source, program.target))
        held = () if rank is None else Reference(text).iter_buffers("source", rank)
        self.ids = {name: buffer.ids for name, buffer in held}
        self.most_id = sum(tensor.numel for tensor in program.plan.tensors) + 1
        self.source = self.placed(filled(program.source, rank, 0), scatter)
        self.target, self.expected = self.placed(self.blank(), scatter), self.blank()
        self.steps = 0
        self.train(1)
        self.plain = affinec.prepare(program, self.source, self.expected)
        self.transfer = affinec.prepare(
            program, self.source, self.target, transport=transport, delta=delta, timeout=60, **options or {}
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.plain.close()
        self.transfer.close()

    def blank(self):
        return filled(self.program.target, self.rank, POISON)

    @staticmethod
    def placed(buffers, rng):
        return {name: scattered(tensor, rng)[0] for name, tensor in buffers.items()} if rng else buffers

    def train(self, share, gently=False):
        """Changes a share of the elements, alike on all replicas: by one unit, or to noise, a zero or a NaN."""
        self.steps += 1
        rng = np.random.default_rng(self.steps)
        chosen, kinds = rng.random(self.most_id) < share, rng.integers(0, 1 if gently else 7, self.most_id)
        noise = rng.integers(-(1 << 63), 1 << 63, self.most_id)
        for name, ids in self.ids.items():
            old = bits(self.source[name]).numpy()
            sign, any_bits = np.iinfo(old.dtype).min, noise[ids].astype(old.dtype)
            with np.errstate(over="ignore"):
                new = np.choose(
                    kinds[ids], [old + 1, old ^ sign, 0 * old, 0 * old + sign, any_bits | ~3, any_bits, any_bits]
                )
            bits(self.source[name]).copy_(torch.from_numpy(np.where(chosen[ids], new, old)))

    def wrong(self):
        return [
            name for name, tensor in self.expected.items() if not torch.equal(bits(self.target[name]), bits(tensor))
        ]

    def run(self, snapshot=False, **options):
        """A run that must equal the plain one. With `snapshot`, the source is overwritten while it is under way."""
        plain = self.plain.run()
        if snapshot:
            kept = {name: bits(tensor).clone() for name, tensor in self.source.items()}
            handle = self.transfer.start(snapshot=True, **options)
            for tensor in self.source.values():
                bits(tensor).fill_(1)
            stats = handle.wait()
            for name, tensor in self.source.items():
                bits(tensor).copy_(kept[name])
        else:
            stats = self.transfer.run(**options)
        assert not self.wrong() and counts(stats) == counts(plain)
        assert stats.wire_bytes <= stats.sent_bytes == plain.wire_bytes
        assert len(self.transfer._wiring.arena) <= self.program.budget.total_bytes
        return stats

    def share_sent(self, **options):
        """Of a full run's bytes, over all processes."""
        stats = self.run(**options)
        wire, sent = total(stats.wire_bytes, stats.sent_bytes)
        return wire / sent

    def fails(self, message, **options):
        with pytest.raises(TransferError, match=message) as caught:
            self.transfer.run(**options)
        return caught.value


def total(*numbers):
    sums = torch.tensor(numbers)
    dist.all_reduce(sums)
    return sums.tolist()


def damaging(rng):
    """Flips a bit of each delta that this process receives."""
    read = Slots.read

    def damaged(slots, message, nbytes):
        data = read(slots, message, nbytes)
        if nbytes:
            data[rng.randrange(nbytes)] ^= 1 << rng.randrange(8)
        return data

    return mock.patch.object(Slots, "read", damaged)


def upset(job, rng):
    """One thing that may befall a long job. All processes draw the same, and one is the victim."""
    kind, mine = rng.randrange(9), rng.randrange(SIZE) == dist.get_rank()
    name = sorted(job.target)[job.steps % len(job.target)] if job.target and mine else None
    if kind == 0 and name:
        if job.target[name].numel():
            bits(job.target[name]).numpy()[tuple(np.array(job.target[name].shape) // 2)] ^= 1
    elif kind == 1 and mine:
        job.target = job.blank()
        job.transfer.rebind(target=job.target)
    elif kind == 2 and mine:
        job.source.update({name: bits(tensor).clone().view(tensor.dtype) for name, tensor in job.source.items()})
        job.transfer.rebind(), job.plain.rebind()
    elif kind == 3:  # a run that fails when the targets are written
        with mock.patch.object(job.transfer._runner.codec, "end", return_value="injected" if mine else None):
            job.fails("injected")
        job.train(0.02)
    elif kind == 4:  # one that is refused when the snapshot has moved on
        with mock.patch.object(job.transfer, "_read_sides", return_value=Fault("injected") if mine else None):
            handle = job.transfer.start(snapshot=True)
            with pytest.raises(TransferError, match="injected"):
                handle.wait()
    elif kind == 5:
        with damaging(random.Random(job.steps)):
            try:
                job.transfer.run()
            except TransferError as error:
                assert "damaged" in str(error)


def random_runs_equal_full_runs(seeds=range(20), transports=("gloo", "shm")):
    """Ten runs of each spec, after its first."""
    shrunk = 0
    for seed in seeds:
        rng, options = random.Random(seed), random_options(seed)
        if seed % 3:
            options["budget"] = StagingBudget(rng.choice([400, 3000, 8 << 20]), rng.choice([20_000, 256 << 20]))
        text = random_spec(seed, seed % 4 < 2, SIZE, stretch=16 if seed % 3 else 1)
        scatter = random.Random(seed) if seed % 5 == 0 else None
        with (
            mock.patch.object(snapshot, "_CHUNK", rng.choice([128, 1024, 1 << 19])),
            mock.patch.object(snapshot, "_LEAST_RUN", [1, 1024][seed % 7 == 0]),
            mock.patch.object(snapshot, "_THREADS_FROM", [0, 1 << 30][seed % 2]),
            mock.patch.object(host, "usable_cores", return_value=[1, 3 * SIZE][seed % 4 == 0]),
            mock.patch.object(wiring, "_SPIN", 0),
            mock.patch.object(peer_arena, "_FRAGMENT", rng.choice([256, 1 << 20])),
            Job(text, rng.choice(transports), scatter=scatter, **options) as job,
        ):
            job.run()
            schedule = job.program.transfer_schedule
            priced = snapshot_bytes(schedule, schedule.routes[~schedule.routes.is_local], SIZE)[dist.get_rank()]
            assert job.transfer._runner.codec.snapshot.nbytes == priced
            for share in rng.sample([0, 0.005, 0.005, 0.02, 0.02, 0.02, 0.1, 0.3, 0.6, 1], 10):
                job.train(share)
                upset(job, rng)
                try:
                    stats = job.run(snapshot=rng.random() < 0.3, verify=rng.random() < 0.2)
                except AssertionError as error:
                    raise AssertionError(f"seed {seed}") from error
                shrunk += 0 < stats.wire_bytes < stats.sent_bytes
    assert total(shrunk)[0] > len(seeds)


def model(source="bf16", target="t", replicas=1, rows=256):
    """Two tensors, from rows on process 0 to columns on as many replicas as are asked for."""
    return f"""
    tensor a : {source}[{rows}, 192]
    tensor b : {source}[64, 128]
    layout train on mesh(dp = 1) {{ for t in tensors("*") {{ "{{t}}" = t }} }}
    layout serve on mesh(replica = {replicas}) at 1 {{ for t in tensors("*") {{ "{{t}}" = {target} }} }}
    reshard train -> serve
    """


def only_changes_travel_in_every_form():
    forms = [model(), model(target="t.T"), model("f32", "cast(t, bf16)"), model("bf16", "cast(t, f32)")]
    forms += [model("f8e5m2", "cast(t, f16)"), model("f8e4m3", "cast(t, bf16)"), model("bf16", "scale(t, 1 / 3)")]
    for number, text in enumerate(forms):
        with Job(text, ["gloo", "shm"][number % 2], budget=StagingBudget(40_000)) as job:
            assert job.share_sent() == 1 and job.share_sent() == 0
            for _ in range(3):  # so that NaNs of all kinds become old values
                job.train(0.03)
                assert 0 < job.share_sent() < 0.12, text
            job.train(1)
            assert job.share_sent() == 1
            job.train(0.01)
            assert job.share_sent(full=dist.get_rank() == 1) == 1


def masters_that_round_alike_cost_nothing():
    with Job(model("f32", "cast(t, bf16)")) as job:
        for tensor in job.source.values():
            tensor.fill_(1.0)
        job.run()
        job.train(1, gently=True)
        stats = job.run()
        assert stats.wire_bytes == 0 and stats.changed_share == (None if dist.get_rank() else 0)


def replicas_share_one_snapshot_and_relays_pass_deltas_on():
    for topology in (None, slow_network(1)):
        windows = []
        options = {"on_window": windows.append, "window": 2}
        with Job(model(replicas=3), topology=topology, budget=StagingBudget(40_000), options=options) as job:
            first, before = job.run(), {name: bits(tensor).clone() for name, tensor in job.source.items()}
            job.train(0.01, gently=True)
            stats, once = job.run(), 2 * (256 * 192 + 64 * 128)
            kept = job.transfer._runner.codec.snapshot.nbytes
            if dist.get_rank():  # a relay sends an element to one neighbour on the ring, or to both
                assert stats.sent_bytes / 2 <= kept <= min(once, stats.sent_bytes)
            else:
                assert kept == once
            assert (total(min(stats.sent_bytes, 1))[0] > 1) == (topology is not None)
            assert stats.wire_bytes <= stats.sent_bytes / 30
            priced = affinec.inspect(job.program, changed=0.01).delta
            assert priced.wire_bytes == pytest.approx(total(stats.wire_bytes)[0], rel=0.3)
        changed = sum(int((bits(tensor) != before[name]).sum()) for name, tensor in job.source.items())
        if dist.get_rank() == 0:
            assert (stats.changed_elements, stats.changed_share) == (changed, changed / (once / 2))
        assert (windows[0].wire_bytes, windows[0].changed_share) == (
            first.wire_bytes + stats.wire_bytes,
            stats.changed_share,
        )


def only_the_affected_part_goes_in_full():
    with Job(model(replicas=2)) as job:
        job.run()
        b_once, me = 64 * 128 / (256 * 192 + 64 * 128) / 2, dist.get_rank()
        if me == 1:
            job.target["b"][3].zero_()
        assert job.share_sent() == pytest.approx(b_once, abs=0.001) and job.share_sent() == 0
        if me == 2:
            job.transfer.mark_written(["b"])
            with pytest.raises(TransferError, match="did you mean `b`"):
                job.transfer.mark_written(["bb"])
            for names in (None, 5, [["b"]]):
                with pytest.raises(affinec.AffinecError, match="must be"):
                    job.transfer.mark_written(names)
        assert job.share_sent() == pytest.approx(b_once, abs=0.001)
        if me == 2:
            job.target["b"] = job.blank()["b"]
            job.transfer.rebind()
        assert job.share_sent() == pytest.approx(b_once, abs=0.001)
        if me == 1:
            job.target["a"].data.zero_()
            job.target["b"].data.zero_()
            job.transfer.rebind(target=job.target)
        assert job.share_sent() == 0.5
        job.target.update({name: tensor.clone() for name, tensor in job.target.items()})
        job.source.update({name: tensor.clone() for name, tensor in job.source.items()})
        assert job.share_sent() == 0


def a_collective_into_a_target_is_seen():
    pair, me = dist.new_group([1, 2]), dist.get_rank()
    with torch.inference_mode():
        job = Job(model(replicas=2))
    with job:
        job.run()
        b_once = 64 * 128 / (256 * 192 + 64 * 128) / 2
        if me in (1, 2):
            dist.broadcast(job.target["b"] if me == 2 else torch.ones_like(job.target["b"]), 1, group=pair)
        job.transfer.rebind()
        assert job.share_sent() == pytest.approx(b_once, abs=0.001) and job.share_sent() == 0


def load_into_counts_as_a_write():
    """The file differs from the target in one element."""
    with Job(model()) as job, tempfile.TemporaryDirectory() as folder:
        job.run()
        for other_name in (torch.Tensor.detach, lambda tensor: tensor.data):
            if dist.get_rank() == 1:
                bits(stored := job.target["b"].clone())[5, 5] ^= 1
                save_file({"b": stored}, f"{folder}/b.safetensors")
                affinec.load_into(f"{folder}/b.safetensors", {"b": other_name(job.target["b"])})
            assert 0 < job.share_sent() < 1


def tied_targets_take_each_change_once():
    text = model().replace('{ "{t}" = t } }\n    reshard', '{ "{t}" = t\n"{t}.head" = t } }\n    reshard')
    with Job(text) as job:
        if job.target:
            job.target["a.head"] = job.target["a"]
        job.transfer.rebind()
        job.run()
        job.train(0.01)
        assert 0 < job.share_sent() < 0.05


def a_write_to_a_neighbour_in_one_flat_buffer_costs_nothing():
    with Job(model()) as job:
        flat = torch.zeros(3, 256 * 192, dtype=torch.bfloat16)
        if job.target:
            job.target.update(a=flat[0].view(256, 192), b=flat[1].view(256, 192)[:64, :128])
        job.run()
        flat[2].add_(1)
        flat[1].view(256, 192)[:, 128:].add_(1)  # between the rows of `b`
        assert job.share_sent() == 0


def a_damaged_delta_is_an_error_and_the_next_run_repairs_it():
    with Job(model()) as job:
        job.run()
        job.train(0.01)
        with damaging(random.Random(0)):
            error = job.fails("process 1: a delta from process 0 is damaged: its checksum is wrong")
        assert error.processes == (1,) and not job.wrong(), "the targets are those of the run before"
        assert job.share_sent() == 1
        job.train(0.01)
        job.transfer._runner.codec.versions._held -= dist.get_rank() == 1
        job.fails("applies to version 3, and the target holds version 2")


def all_must_agree_on_delta():
    program = affinec.compile(affinec.parse(model()))
    source, target = (filled(side, rank_at(side, dist.get_rank()), 0) for side in (program.source, program.target))
    with pytest.raises(TransferError, match="process 1: it passes another `delta`: it has False"):
        affinec.prepare(program, source, target, delta=dist.get_rank() != 1)
    with pytest.raises(TransferError, match="delta must be True or False, not str"):
        affinec.prepare(program, source, target, delta="no")


SUMS_AND_COPIES = """
tensor y : f32[32, 64]
tensor w : f32[64, 64]
layout parts on mesh(r = 4) {
    y = partial(y, r)
    w = split(w, 0, r)
}
layout whole on mesh(r = 4) {
    y = y
    w = cast(split(w, 1, r), bf16)
}
reshard parts -> whole
"""


def a_snapshot_frees_the_source_before_any_peer_has_started():
    for delta, transport in ((False, "gloo"), (False, "shm"), (True, "gloo")):
        with Job(SUMS_AND_COPIES, transport, delta) as job:
            for verify in (False, True):
                job.train(0.02)
                job.plain.run()
                before = {name: tensor.clone() for name, tensor in job.target.items()}
                if dist.get_rank() == 0:
                    handle = job.transfer.start(verify, snapshot=True)
                    kept = {name: tensor.clone() for name, tensor in job.source.items()}
                    for tensor in job.source.values():
                        tensor.zero_()
                    assert all(torch.equal(bits(before[name]), bits(job.target[name])) for name in before)
                dist.barrier()
                if dist.get_rank() == 0:
                    handle.wait()
                    torch._foreach_copy_(list(job.source.values()), list(kept.values()))
                else:
                    job.transfer.run()
                assert not job.wrong()
                job.train(0.02)
                job.run()


def what_a_snapshot_cannot_do_is_refused():
    with Job(SUMS_AND_COPIES, delta=False) as job:
        job.run(snapshot=True, verify=dist.get_rank() == 1)
        job.transfer.rebind(target=job.target | {"y": job.source["y"]})
        with pytest.raises(TransferError, match="leave out `snapshot=True`"):
            job.transfer.start(snapshot=True).wait()
        # Queued runs in place write their own source, and that is no fault.
        for handle in [job.transfer.start(), job.transfer.start()]:
            handle.wait()


def a_source_that_is_written_during_a_run_is_an_error():
    for delta in (False, True):
        with Job(model(), delta=delta) as job:
            job.run()
            handle = job.transfer.start() if dist.get_rank() == 0 else None
            job.train(0.01)
            dist.barrier()
            with pytest.raises(TransferError, match="process 0: source buffer `a` was written after `start`") as caught:
                handle.wait() if handle else job.transfer.run()
            assert not caught.value.targets_touched
            job.run()


def a_target_that_is_written_during_a_run_is_an_error():
    def write_during_run(job, tensor):
        pipeline = job.transfer._runner.pipeline
        run = pipeline.run
        with mock.patch.object(pipeline, "run", lambda *args: (run(*args), dist.get_rank() == 1 and tensor.zero_())[0]):
            job.transfer.start().wait()

    for delta in (False, True):
        with Job(model(), delta=delta) as job:
            job.run()
            with pytest.raises(TransferError, match="process 1: the targets do not hold the source's values of `b`"):
                write_during_run(job, job.target.get("b"))
            job.run()
            neighbour, place = torch.zeros(2, 64, 128, dtype=torch.bfloat16)
            if job.target:
                job.target["b"] = place
            job.transfer.rebind()
            write_during_run(job, neighbour)
            assert not job.wrong()


def modules_of_dtensors_and_fused_optimizers_are_watched_too():
    torch.manual_seed(0)
    mesh, (trained, served) = init_device_mesh("cpu", (SIZE,)), (torch.nn.Linear(256, 256, bias=False) for _ in "ab")
    for module, axis in ((trained, 0), (served, 1)):
        module.weight = torch.nn.Parameter(distribute_tensor(module.weight.detach(), mesh, [Shard(axis)]))
    trained.weight.grad = torch.ones_like(trained.weight)
    with affinec.prepare_state_dicts(trained, served, delta=True) as transfer:
        full = transfer.run().wire_bytes
        trained.to(torch.float64).to(torch.float32)  # new memory
        assert transfer.run().wire_bytes == 0
        with torch.no_grad():
            served.weight.mul_(2)
        assert transfer.run().wire_bytes == full
        for kind in ("foreach", "fused"):
            handle = transfer.start() if dist.get_rank() else None
            torch.optim.AdamW(trained.parameters(), **{kind: True}).step()
            dist.barrier()
            with pytest.raises(TransferError, match="process 1: source buffer `weight` was written"):
                handle.wait() if handle else transfer.run()
        transfer.run()
        assert torch.equal(trained.weight.full_tensor(), served.weight.full_tensor())


CHECKS = [
    modules_of_dtensors_and_fused_optimizers_are_watched_too,
    random_runs_equal_full_runs,
    only_changes_travel_in_every_form,
    masters_that_round_alike_cost_nothing,
    replicas_share_one_snapshot_and_relays_pass_deltas_on,
    only_the_affected_part_goes_in_full,
    a_collective_into_a_target_is_seen,
    load_into_counts_as_a_write,
    tied_targets_take_each_change_once,
    a_write_to_a_neighbour_in_one_flat_buffer_costs_nothing,
    a_damaged_delta_is_an_error_and_the_next_run_repairs_it,
    all_must_agree_on_delta,
    a_snapshot_frees_the_source_before_any_peer_has_started,
    what_a_snapshot_cannot_do_is_refused,
    a_source_that_is_written_during_a_run_is_an_error,
    a_target_that_is_written_during_a_run_is_an_error,
]


def run_checks(checks):
    for check in checks:
        check()
    return True


def test_deltas_and_snapshots():
    """One set of processes runs all checks. A failure's traceback names the check."""
    assert all(launch(run_checks, SIZE, CHECKS))
