"""Relays at sizes where a route for each holder and receiver would be too many. Most tests lower that size to zero."""

import pytest

import affinec
from affinec import StagingBudget
from affinec.schedule import merged_relays
from tests.schedule.test_schedule import check_schedules
from tests.support import compiled, slow_network


def spec(trainers, replicas, at, rows=48, columns=512, source="chunk(t, 0, dp)"):
    return f"""
for i in range(2) {{
    tensor "w{{i}}" : f32[{rows}, {columns + 2}]
    tensor "norm{{i}}" : bf16[{rows}, 6]
}}
tensor bias : f32[5]
layout train on mesh(copy = {trainers[0]}, dp = {trainers[1]}) {{
    for t in tensors("*[01]") {{ "{{t}}" = {source} }}
    bias = bias
}}
layout serve on mesh(replica = {replicas}, tp = 2) at {at} {{
    for t in tensors("w*") {{ "{{t}}" = cast(split(t, 1, tp), f16) }}
    for t in tensors("norm*") {{ "{{t}}" = cast(t, f32) }}
    tied = cast(norm0, f32)
    bias = bias
}}
reshard train -> serve
"""


@pytest.mark.parametrize("budget", [StagingBudget(), StagingBudget(600, 3000)])
@pytest.mark.parametrize(
    ("text", "per_node"),
    [
        (spec((1, 6), 4, at=6), 2),
        (spec((2, 5), 5, at=11), 4),
        (spec((1, 12), 6, at=0), 4),
        (spec((2, 4), 3, at=8, source="partial(chunk(t, 0, dp), copy) if t.dtype == bf16 else chunk(t, 0, dp)"), 2),
    ],
    ids=["apart", "replicated and uneven", "on the same processes", "beside sums"],
)
def test_merged_relays_deliver_every_byte_within_the_budget(text, per_node, budget, monkeypatch):
    monkeypatch.setattr(merged_relays, "MERGE_FROM", 0)
    program, samples = compiled(text, topology=slow_network(per_node), budget=budget)
    routes = program.transfer_schedule.routes
    assert (
        (routes.stop > program.transfer_schedule.flows.elements[routes.flow]) & routes.is_forward & (routes.slices > 1)
    ).any()
    targets = affinec.run_local(program, {rank: samples.sources(rank) for rank in range(program.source.size)})
    assert [fault for rank, buffers in targets.items() for fault in samples.faults(rank, buffers)] == []
    check_schedules({process: program.schedule(process) for process in program.transfer_schedule.processes}, budget)

    report = affinec.inspect(program).to_json()
    by_tensor = sum(tensor["network_bytes"] * (1 + tensor["alike"]) for tensor in report["tensors"])
    assert by_tensor == pytest.approx(report["network_bytes"], abs=8)


def test_routes_grow_with_the_sum_of_trainers_and_replicas():
    program = affinec.compile(affinec.parse(spec((1, 4096), 2048, at=4096, rows=1 << 17, columns=1 << 16)))
    assert len(program.transfer_schedule.routes) < 50 * program.size
    assert program.schedule(5000).received_bytes == (1 << 17) * (2 * (1 << 15) * 2 + 4 + 2 * 6 * 2) + 20
