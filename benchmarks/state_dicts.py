"""Times `prepare_state_dicts` on very many DTensors, beside an earlier commit.

    python benchmarks/state_dicts.py [--base TREE] [--tensors 15000] [--repeats N]

TREE is a checkout of the commit to compare with. Two processes move small tensors from row shards to column shards.
Then process 0 alone hears from simulated peers that all hold the same tensors, and its peak memory is measured.
"""

from __future__ import annotations

import argparse
import hashlib
import importlib
import json
import os
import resource
import selectors
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from common import duration, median_of, print_table
from group import together
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import affinec


def names(count: int) -> list[str]:
    return [f"model.layers.{n // 384}.mlp.experts.{n % 384 // 3}.proj{n % 3}.weight" for n in range(count)]


def sharded(count: int, axis: int, filled: bool) -> dict[str, DTensor]:
    mesh, shard = DeviceMesh("cpu", [0, 1]), torch.arange(16.0 * 32).view(16, 32).chunk(2, axis)[dist.get_rank()]
    return {name: DTensor.from_local((shard + n) * filled, mesh, [Shard(axis)]) for n, name in enumerate(names(count))}


def time_transfer(count: int) -> dict[str, float]:
    affinec.prepare_state_dicts(sharded(3, 0, True), sharded(3, 1, False)).run()  # loads all code
    source, target = sharded(count, 0, True), sharded(count, 1, False)
    times = together({"prepare": lambda: affinec.prepare_state_dicts(source, target).close()}, repeats=5)
    with affinec.prepare_state_dicts(source, target) as transfer:
        times |= together({"run": transfer.run}, repeats=21)
        times |= together({"start and wait": lambda: transfer.start().wait()}, repeats=21)
    expected = sharded(count, 1, True)
    assert all(torch.equal(target[name].to_local(), expected[name].to_local()) for name in target)
    return times


def times_of(tree: Path, count: int) -> dict[str, float]:
    command = [sys.executable, __file__, "--time-this-tree", "--tensors", str(count)]
    return json.loads(subprocess.check_output(command, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree)}))


def play_peers(connections: list[socket.socket], text: str, position: list) -> None:
    """Says what `share_texts` would on each peer, and throws the answers away. Half of them have another text."""
    from affinec.cluster.channel import frame
    from affinec.cluster.control import _VOTE

    other, half, selector = text + " ", len(connections) // 2, selectors.DefaultSelector()
    digests = [hashlib.sha256(each.encode()).hexdigest() for each in (text, other)]
    for process, connection in enumerate(connections, 1):
        note = {"source": [process, [[process]], *position[2:]]}
        votes = [None, [digests[process > half], note], other if process == half + 1 else None, None]
        connection.sendall(b"".join(frame(_VOTE, vote) for vote in votes))
        selector.register(connection, selectors.EVENT_READ)
    while selector.get_map():
        for key, _ in selector.select():
            if not key.fileobj.recv(1 << 20):
                selector.unregister(key.fileobj)


def memory_of_process_0(size: int, count: int) -> int:
    """The peak of Python's allocations while it describes its tensors, hears all others and builds their layout."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from affinec.cluster.channel import Channel
    from affinec.cluster.control import Control
    from affinec.layouts.dtensor import exchange
    from affinec.layouts.dtensor.live_state import LiveState
    from affinec.layouts.dtensor.state_layout import state_layout

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    mesh = DeviceMesh("cpu", list(range(size)))
    state = {name: DTensor.from_local(torch.zeros(2, 8), mesh, [Shard(0)]) for name in names(count)}
    with mock.patch.object(exchange, "share_texts", wraps=exchange.share_texts) as shared:
        exchange.gather_sides(Control(0, 1, 300), {"source": (LiveState(state), None)}, None)
    _, text, note = shared.call_args.args

    pairs = [socket.socketpair() for _ in range(size - 1)]
    if not (child := os.fork()):
        for ours, _ in pairs:
            ours.close()
        play_peers([theirs for _, theirs in pairs], text, note["source"])
        os._exit(0)
    control = Control(0, size, 300)
    for peer, (ours, theirs) in enumerate(pairs, 1):
        theirs.close()
        control.adopt(peer, Channel(ours))
    control.begin()
    tracemalloc.start()
    layout = state_layout(exchange.gather_sides(control, {"source": (LiveState(state), None)}, None)["source"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    control.close()
    os.waitpid(child, 0)
    dist.destroy_process_group()
    assert (layout.size, len(layout.buffers)) == (size, count)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", type=Path)
    parser.add_argument("--tensors", type=int, default=15000)
    parser.add_argument("--repeats", type=int, default=3, help="how often the two commits take turns")
    parser.add_argument("--time-this-tree", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.time_this_tree:
        folder = "cluster" if Path(affinec.__file__).with_name("cluster").is_dir() else "runtime"
        launch = importlib.import_module(f"affinec.{folder}.launch").launch
        print(json.dumps(launch(time_transfer, 2, options.tensors)[0]))
        return

    trees = [Path(__file__).resolve().parents[1], *([options.base.resolve()] if options.base else [])]
    runs = [[times_of(tree, options.tensors) for tree in trees] for _ in range(options.repeats)]
    ours, *others = map(median_of, zip(*runs, strict=True))
    base = others[0] if others else {}
    rows = []
    for step, seconds in ours.items():
        beside = [f"{duration(base[step])} at the base", f"{base[step] / seconds:.1f}x as fast"] if base else ["", ""]
        rows.append([f"{step}, {options.tensors:,} DTensors a side", duration(seconds), *beside])
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    few, many = (memory_of_process_0(size, options.tensors) / 2**20 for size in (64, 1024))
    rows.append(["process 0 of 1,024, peak memory", f"{many:.1f} MiB", f"{few:.1f} MiB for 64", f"{many / few:.2f}x"])
    print_table(["workload", "affinec", "beside", "ratio"], rows)


if __name__ == "__main__":
    main()
