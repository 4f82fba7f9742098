"""Compile time beside DeepSpeed: python benchmarks/compile.py [ROW ...]

affinec's schedules are lazy. Where a row times schedules, it also builds the message and chunk tables that a process
needs before it can run, and its arenas, so nothing is put off past the clock. Peak memory is that of a fresh process
which builds the input and compiles it once.
"""

from __future__ import annotations

import argparse
import gc
import json
import math
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import workloads
from common import duration, medians, print_table
from workloads import LLAMA_70B, LLAMA_405B, Llama, Map

import affinec
from affinec.ir.plan import Plan
from affinec.layouts.presets.specs import Preset, spec_text
from affinec.schedule.expand.steps import steps_of

MIB = 1 << 20
MAPS = {"interleaved": workloads.interleaved_maps, "comb": workloads.comb_maps, "shuffled": workloads.shuffled_maps}


class Result(NamedTuple):
    workload: str
    ours: str
    beside: str = ""
    ratio: str = ""
    goal: str = ""
    met: bool | None = None


class WrongResult(Exception):
    pass


def require(condition: bool, what: str) -> None:
    if not condition:
        raise WrongResult(what)


@cache
def deepspeed() -> Any:
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed.checkpoint.affine_transfer_executor

    gc.freeze()  # or both sides would pay for scanning torch's objects in each full collection
    return deepspeed.checkpoint


def _with_peak(function: Callable[..., object], *arguments: object) -> float:
    function(*arguments)
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage would report the parent's peak
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MIB


def peak_mib(function: Callable[..., object], *arguments: object) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def plan_maps(source: Map, target: Map) -> Plan:
    return affinec.plan_transfers(*(affinec.Layout.from_affine_maps({"w": side}, "i32") for side in (source, target)))


def peer_plan(source: Map, target: Map, lifted: bool = False) -> Any:
    planner, read = deepspeed().affine_transfer, deepspeed().affine.ParamAffineMap.from_dict
    names = ("max_pieces_per_map", "max_pair_checks", "max_segments", "max_plan_bytes", "max_merge_checks")
    limits = planner.PlanBudget(**dict.fromkeys(names, 1 << 40)) if lifted else None
    return planner.plan_transfer(read(target), read(source), limits)


def check_moves(plan: Plan, source: Map, target: Map) -> None:
    """Runs the plan on a tensor whose elements all differ."""
    import torch

    whole = np.arange(math.prod(source["logical_shape"]), dtype=np.int32)

    def view(flat: np.ndarray, shape: list[int], offset: int, strides: list[int]) -> np.ndarray:
        return np.ndarray(shape, flat.dtype, flat, offset * 4, [stride * 4 for stride in strides])

    def shard(entry: Map) -> torch.Tensor:
        values = np.empty(entry["shard_shape"], np.int32)
        for piece in entry["pieces"]:
            view(values, piece["shape"], *piece["dest"])[...] = view(whole, piece["shape"], *piece["source"])
        return torch.from_numpy(values)

    moved = affinec.run_local(affinec.compile(plan), {r: {"w": shard(entry)} for r, entry in source["ranks"].items()})
    require(all(torch.equal(moved[r]["w"], shard(entry)) for r, entry in target["ranks"].items()), "wrong shards")


def beside_peer(name: str, pieces: int, lifted: bool, repeats: int) -> tuple[str, str, str, float]:
    maps = MAPS[name](pieces)
    check_moves(plan_maps(*maps), *maps)
    require(peer_plan(*maps, lifted).moved_elements == math.prod(maps[0]["logical_shape"]), "DeepSpeed's plan")
    sides = {"ours": partial(plan_maps, *maps), "peer": partial(peer_plan, *maps, lifted)}
    ours, peer = medians(sides, repeats, warmups=0).values()
    return f"{name}, {pieces:,} pieces, dicts to a checked plan", duration(ours), duration(peer), peer / ours


def interleaved() -> Iterator[Result]:
    name, ours, peer, ratio = beside_peer("interleaved", 4096, lifted=False, repeats=7)
    yield Result(name, ours, f"DeepSpeed {peer}", f"{ratio:.0f}x as fast", "25x", ratio >= 25)


def shuffled() -> Iterator[Result]:
    """The pieces of `interleaved` and `comb` come in runs that fold before the sweep. These do not."""
    name, ours, peer, ratio = beside_peer("shuffled", 4096, lifted=True, repeats=3)
    yield Result(name, ours, f"DeepSpeed {peer}, limits lifted", f"{ratio:.0f}x as fast")


def comb() -> Iterator[Result]:
    name, ours, peer, ratio = beside_peer("comb", 1023, lifted=True, repeats=3)
    yield Result(name, ours, f"DeepSpeed {peer}, limits lifted", f"{ratio:.0f}x as fast")


def _compile_maps(name: str, pieces: int) -> None:
    affinec.compile(plan_maps(*MAPS[name](pieces)))


def _time_sizes(name: str, sizes: tuple[int, ...]) -> list[float]:
    sides = {}
    for pieces in sizes:
        source, target = MAPS[name](pieces)
        sides[str(pieces)] = partial(plan_maps, source, target)
        sent = affinec.schedule_transfers(plan_maps(source, target)).values()
        filled = sum(each.received_bytes + each.local_copy_bytes for each in sent)
        require(filled == 4 * math.prod(source["logical_shape"]), "bytes that reach the target")
    return list(medians(sides, repeats=3, warmups=0).values())


def scaling() -> Iterator[Result]:
    sizes = (10_000, 100_000, 1_000_000)
    for name in MAPS:
        seconds = _time_sizes(name, sizes)
        for pieces, now, before in zip(sizes[1:], seconds[1:], seconds, strict=False):
            beside, growth = f"{duration(before)} for a tenth", now / before
            yield Result(f"{name}, {pieces:,} pieces", duration(now), beside, f"{growth:.1f}x", "15x", growth <= 15)
        dicts, peak = peak_mib(MAPS[name], sizes[-1]), peak_mib(_compile_maps, name, sizes[-1])
        what, beside = f"{name}, {sizes[-1]:,} pieces, peak memory", f"{dicts:.0f} MiB for the input dicts alone"
        goal = ("", None) if name == "shuffled" else ("1 GiB in all", peak < 1024)
        yield Result(what, f"{peak:.0f} MiB", beside, f"{peak - dicts:.0f} MiB more", *goal)


def plan_text(text: str) -> Plan:
    spec = affinec.parse(text)
    return affinec.plan_transfers(spec.source, spec.target)


def strided() -> Iterator[Result]:
    texts = {rows: workloads.strided_spec(rows) for rows in (10**3, 10**9)}
    few, many = (plan_text(text) for text in texts.values())
    check_moves(plan_maps(*(maps := [side.to_affine_maps()["w"] for side in (few.source, few.target)])), *maps)
    filled = sum(each.received_bytes + each.local_copy_bytes for each in affinec.schedule_transfers(many).values())
    require(filled == 10**9 * 64 * 2, "bytes that reach the target")
    short, long = medians({str(rows): partial(plan_text, text) for rows, text in texts.items()}, 21).values()
    yield Result(
        "w[r::7] to w[r::5], 10^9 rows, text to a checked plan",
        f"{duration(long)}, {many.copies} copies",
        f"{duration(short)}, {few.copies} copies for 10^3 rows",
        f"{long / short:.2f}x",
        "2x, no more copies",
        long <= 2 * short and many.copies <= few.copies,
    )


def expanded(schedule: affinec.ProcessSchedule) -> affinec.ProcessSchedule:
    """Builds what is lazy in a schedule: its messages in order, the chunks of each, and its arenas."""
    steps = steps_of(schedule)
    for payload, messages in zip(schedule.payloads, steps.messages, strict=True):
        payload.chunks(messages)
    require(schedule.staging_bytes >= 0 and schedule.rounds > 0, "an idle process")
    return schedule


def schedule_text(text: str, process: int | None = None) -> dict[int, affinec.ProcessSchedule]:
    schedules = affinec.schedule_transfers(plan_text(text), process=process)
    return {each: expanded(schedule) for each, schedule in schedules.items()}


def schedule_figures(text: str) -> list[tuple[int, int, int]]:
    """What a user reads of every schedule, with no table of chunks."""
    schedules = affinec.schedule_transfers(plan_text(text)).values()
    return [(each.sent_bytes, each.rounds, each.staging_bytes) for each in schedules]


def needed_bytes(model: Llama) -> int:
    """What one serving process holds."""
    tensors = workloads.llama_tensors(model).values()
    return sum(2 * math.prod(shape) // (1 if axis is None else model.tp) for shape, axis in tensors)


@cache
def peer_llama_70b() -> tuple[float, float]:
    """DeepSpeed's seconds, from map objects that are built beforehand, and its largest staging in MiB. One run."""
    model, peer = LLAMA_70B, deepspeed()
    executor, read = peer.affine_transfer_executor, peer.affine.ParamAffineMap.from_dict
    source, target = workloads.llama_maps(model)
    pairs = [(read(target[name]), read(source[name])) for name in source]
    servers = range(model.replicas * model.tp)
    endpoints = executor.TransferEndpoints(
        {r: r for r in range(model.trainers)}, {r: model.trainers + r for r in servers}
    )
    start = time.perf_counter()
    plans = [peer.affine_transfer.plan_transfer(*pair) for pair in pairs]
    schedules = executor.schedule_transfers(plans, endpoints, executor.StagingBudget(), 2).values()
    seconds = time.perf_counter() - start
    require(2 * sum(plan.moved_elements for plan in plans) == len(servers) * needed_bytes(model), "DeepSpeed's bytes")
    staged = (sum(each.send_arena_elements.values()) + sum(each.receive_arena_elements.values()) for each in schedules)
    return seconds, 2 * max(staged) / MIB


def llama_70b() -> Iterator[Result]:
    model, text = LLAMA_70B, workloads.llama_spec(LLAMA_70B)
    schedules = schedule_text(text).values()
    sent, needed = sum(each.sent_bytes for each in schedules), model.replicas * model.tp * needed_bytes(model)
    received = [each.received_bytes for each in schedules if each.process >= model.trainers]
    require(received == [needed_bytes(model)] * model.replicas * model.tp, "bytes that reach the target")
    staging = max(each.staging_bytes for each in schedules) / MIB
    peer, peer_staging = peer_llama_70b()
    sides = {
        "schedules": partial(schedule_text, text),
        "schedules' bytes, rounds and staging": partial(schedule_figures, text),
    }
    for what, ours in medians(sides, 9, warmups=0).items():
        name, ratio = f"llama-70b, text to all {len(schedules)} {what}", peer / ours
        yield Result(name, duration(ours), f"DeepSpeed {duration(peer)}", f"{ratio:.0f}x as fast", "100x", ratio >= 100)
    yield Result(
        "llama-70b, bytes sent", f"{sent:,}", f"{needed:,} needed", f"{sent / needed:.2f}x", "1x", sent == needed
    )
    yield Result("llama-70b, largest staging", f"{staging:.0f} MiB", f"DeepSpeed {peer_staging:.0f} MiB")


def llama_405b() -> Iterator[Result]:
    model, text = LLAMA_405B, workloads.llama_spec(LLAMA_405B)
    peer, _ = peer_llama_70b()
    for role, process in (("a trainer", 0), ("a server", model.trainers)):
        name = f"llama-405b, text to the schedule of {role}"
        (ours,) = medians({"ours": partial(schedule_text, text, process)}, 3, warmups=0).values()
        beside = f"DeepSpeed's llama-70b {duration(peer)}"
        yield Result(name, duration(ours), beside, f"{ours / peer:.3f}x", "0.25x", ours <= peer / 4)
        peak = peak_mib(schedule_text, text, process)
        yield Result(f"{name}, peak memory", f"{peak:.0f} MiB", goal="1 GiB", met=peak < 1024)
    program = affinec.compile(affinec.parse(text))
    schedules = [program.schedule(process) for process in range(program.size)]
    require(all(each.received_bytes == needed_bytes(model) for each in schedules[model.trainers :]), "bytes received")
    staging = max(each.staging_bytes for each in schedules) / MIB
    name = f"llama-405b, largest staging of {program.size:,} processes"
    yield Result(name, f"{staging:.0f} MiB", goal="256 MiB", met=staging <= 256)
    with tempfile.TemporaryDirectory() as folder:
        program.save(path := Path(folder, "llama.aprog"))
        require(affinec.Program.load(path).digest == program.digest, "the program file")
        size = path.stat().st_size / 1e6
    yield Result("llama-405b, program file", f"{size:.2f} MB", goal="10 MB", met=size < 10)


def deepseek_v3() -> Iterator[Result]:
    """Whole commands, from FSDP in bf16 to vLLM in FP8."""
    run = partial(subprocess.run, check=True, capture_output=True, text=True)
    with tempfile.TemporaryDirectory() as folder:
        sides = {}
        for experts in (26, 256, 2560):
            config, spec = Path(folder, f"{experts}.json"), Path(folder, f"{experts}.shard")
            config.write_text(json.dumps(workloads.DEEPSEEK_V3 | {"n_routed_experts": experts}))
            presets = "--from", "fsdp:dp=8", "--to", "vllm:tp=4"
            sides[f"spec {experts}"] = partial(run, [sys.executable, "-m", "affinec", "spec", config, *presets])
            sides[f"check {experts}"] = partial(run, [sys.executable, "-m", "affinec", "check", spec])
            spec.write_text(
                spec_text(workloads.DEEPSEEK_V3 | {"n_routed_experts": experts}, *map(Preset.parse, presets[1::2]))
            )
        require("45,395 tensors" in sides["check 256"]().stdout, "the tensors")
        seconds = medians(sides, 5, warmups=0)
    for command in ("spec", "check"):
        for experts, tenth in ((256, 26), (2560, 256)):
            now, before = (seconds[f"{command} {count}"] for count in (experts, tenth))
            name, beside = f"deepseek-v3, affinec {command}, {experts:,} experts", f"{duration(before)} for a tenth"
            yield Result(name, duration(now), beside, f"{now / before:.1f}x", "3x", now <= 3 * before)


def parsing() -> Iterator[Result]:
    """Our loop over lark's tables, which are not public, beside lark's own parser with its own cache of them."""
    with tempfile.TemporaryDirectory() as folder:
        spec, grammar = Path(folder, "model.shard"), Path(__file__).parents[1] / "grammar" / "shard.lark"
        ours = "from affinec.layouts.dsl import parser, syntax; parser.parse_source(syntax.Source('', TEXT))"
        public = (
            f"import lark; lark.Lark.open({str(grammar)!r}, parser='lalr', cache={folder + '/cache'!r}).parse(TEXT)"
        )
        run = partial(subprocess.run, check=True, capture_output=True)
        for count in (10, 20_000):
            spec.write_text("".join(f'tensor "layers.{n}.weight" : bf16[4096, 1024]\n' for n in range(count)))
            start = f"import numpy; TEXT = open({str(spec)!r}).read(); "
            sides = {code: partial(run, [sys.executable, "-c", start + code]) for code in (ours, public)}
            mine, larks = medians(sides, 3).values()
            name = f"parsing {count:,} tensors, whole process"
            yield Result(name, duration(mine), f"lark's parser {duration(larks)}", f"{larks / mine:.1f}x as fast")


def start_up() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        spec, program = Path(folder, "small.shard"), Path(folder, "small.aprog")
        spec.write_text(workloads.SMALL_SPEC)
        commands = {"ours": ["-m", "affinec", "compile", spec, "-o", program], "torch": ["-c", "import torch"]}
        run = partial(subprocess.run, check=True, capture_output=True)
        ours, torch = medians({k: partial(run, [sys.executable, *words]) for k, words in commands.items()}, 5).values()
        require(affinec.Program.load(program).size == 8, "the program file")
    name, ratio = "affinec compile of a small spec, whole process", torch / ours
    yield Result(name, duration(ours), f"import torch {duration(torch)}", f"{ratio:.1f}x as fast", "3x", ratio >= 3)


ROWS = {
    "interleaved": interleaved,
    "shuffled": shuffled,
    "comb": comb,
    "scaling": scaling,
    "strided": strided,
    "llama-70b": llama_70b,
    "llama-405b": llama_405b,
    "deepseek-v3": deepseek_v3,
    "parsing": parsing,
    "start-up": start_up,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    names = parser.parse_args().rows or list(ROWS)
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"no row is named {unknown[0]}")
    results: list[Result] = []
    for name in names:
        print(f"measuring {name}", file=sys.stderr, flush=True)
        try:
            results += ROWS[name]()
        except Exception as error:  # either side may refuse, and the other rows still count
            results.append(Result(name, "failed", f"{type(error).__name__}: {error}".splitlines()[0][:100], met=False))
    verdicts = {True: "yes", False: "NO", None: ""}
    header = ["workload", "affinec", "beside", "ratio", "goal", "met"]
    print_table(header, [(*result[:-1], verdicts[result.met]) for result in results])
    return int(any(result.met is False for result in results))


if __name__ == "__main__":
    sys.exit(main())
