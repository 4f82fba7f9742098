"""The program file. docs/program-format.md describes it."""

import hashlib
import json
import math
import os
import struct
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from affinec.errors import AffinecError, FormatError, expect
from affinec.files.paths import write_whole
from affinec.geometry.columns import Ints
from affinec.geometry.meter import within_memory
from affinec.ir.budget import StagingBudget, TransferEndpoints
from affinec.ir.codec import Reader, Writer
from affinec.ir.json_text import json_bytes
from affinec.ir.layout import stored_version
from affinec.ir.plan import Plan
from affinec.ir.schedule import Flows, Links, Routes, Schedule, place
from affinec.ir.topology import Topology, topology_from_json, topology_to_json

MAGIC = b"\x89APROG\r\n"
VERSION = 3
"""Covers the layout of the file and also how a schedule expands: the order of members, segments and messages.

Version 2 adds block-scaled FP8 and the dtypes that are only copied, and version 3 the other schemes of quantization.
"""

_HEAD = struct.Struct("<8sIQQ32s")  # magic, version, bytes of the body as stored and when inflated, digest
_COUNT = struct.Struct("<Q")
_MAX_BODY = 16 << 30

# The file calls routes "legs" and waves "phases". Each table's keys are in the order of its columns, and of the arrays.
_FLOW_KEYS = ("elements", "first", "later", "stored")
_ROUTE_KEYS = ("flow", "start", "stop", "sender", "receiver", "kind", "phase", "step")
_LINK_KEYS = ("sender", "receiver", "size", "messages", "period", "colour", "lead")
_TABLE_KEYS = {"flows": _FLOW_KEYS, "legs": _ROUTE_KEYS, "links": _LINK_KEYS}
_FORWARD, _FIRST_ADDEND = 1, 2
"""A route's "kind" is 0 for a copy, 1 for a forward, and 2 + i for addend i."""

Contents = tuple[Plan, TransferEndpoints, Topology, Schedule]


def _packed(array: Ints) -> np.ndarray:
    """Each value's difference from the one before, in the narrowest type that holds them all."""
    differences = array.astype(np.int64, order="C").reshape(-1)
    differences[1:] -= array.reshape(-1)[:-1]
    reach = max(int(differences.max(initial=0)), -1 - int(differences.min(initial=0)))
    return differences.astype(f"<i{next(width for width in (1, 2, 4, 8) if reach < 1 << 8 * width - 1)}")


@within_memory("encoding the program")
def _body(contents: Contents) -> list[bytes | memoryview]:
    """Not yet joined, as the digest needs no copy of it."""
    writer, (plan, endpoints, topology, schedule) = Writer(), contents
    header: dict[str, Any] = {
        "plan": writer.plan(plan),
        "endpoints": [sorted(side.items()) for side in (endpoints.source, endpoints.target)],
        "budget": [schedule.budget.bytes_per_peer, schedule.budget.total_bytes],
        "topology": topology_to_json(topology),
        "storages": [writer.storage(storage) for storage in schedule.storages],
        "widths": writer.array(schedule.widths),
        "flow_of": [writer.array(flows) for flows in schedule.flow_of],
        "local_copy_bytes": writer.array(schedule.local_copy_bytes),
        "rounds_per_phase": schedule.rounds_per_wave,
        "lag": schedule.lag,
        "depth": schedule.depth,
    }
    if topology.peer_bandwidth is not None:
        # It has no bearing on a run. Beside the topology, a release that does not know it can pass it over.
        header["peer_bandwidth"] = header["topology"].pop("peer_bandwidth")
    *ranges, is_forward, addend, wave, slice_size = schedule.routes.columns().values()
    routes = *ranges, np.where(addend < 0, is_forward, _FIRST_ADDEND + addend), wave, slice_size
    tables = schedule.flows.columns().values(), routes, schedule.links.columns().values()
    for (table, keys), columns in zip(_TABLE_KEYS.items(), tables, strict=True):
        header[table] = dict(zip(keys, map(writer.array, columns), strict=True))
    packed = [_packed(array) for array in writer.arrays]
    header["shared"] = writer.shared
    header["arrays"] = [[each.itemsize, *array.shape] for each, array in zip(packed, writer.arrays, strict=True)]
    text = json_bytes(header)
    return [_COUNT.pack(sum(map(len, text))), *text, *(each.data for each in packed)]


def _version(contents: Contents) -> int:
    source, target = contents[0].source.tensors, contents[0].target.tensors
    tensors = source.values() if target is source else [*source.values(), *target.values()]
    return stored_version(tensors)


def _digest(body: Iterable[bytes | memoryview], version: int) -> bytes:
    digest = hashlib.sha256(MAGIC + struct.pack("<I", version))
    for part in body:
        digest.update(part)
    return digest.digest()


def digest_of(contents: Contents) -> str:
    return _digest(_body(contents), _version(contents)).hex()


def save_program(contents: Contents, path: str | os.PathLike[str]) -> None:
    body, version = b"".join(_body(contents)), _version(contents)
    stored = zlib.compress(body, 3)
    write_whole(path, _HEAD.pack(MAGIC, version, len(stored), len(body), _digest([body], version)) + stored)


def is_program(path: Path) -> bool:
    """Whether a file is meant as a program rather than a spec."""
    if path.suffix == ".aprog":
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


@within_memory("loading the program")
def load_program(path: str | os.PathLike[str]) -> tuple[Contents, str]:
    """What the file holds, and its digest."""
    expect("a path", path, str | os.PathLike, "a string or a Path")
    try:
        with Path(path).open("rb") as file:
            head = file.read(_HEAD.size)
            if not MAGIC.startswith(head[: len(MAGIC)]):
                raise FormatError(f"{path} is not an affinec program", help="make one with `affinec compile`")
            stored = file.read()
    except (OSError, ValueError) as fault:
        raise FormatError(f"cannot read {path}: {getattr(fault, 'strerror', None) or fault}") from None
    if len(head) < _HEAD.size:
        raise FormatError(f"{path} is truncated: it has {len(head)} bytes, and the header alone takes {_HEAD.size}")
    _, version, stored_size, size, digest = _HEAD.unpack(head)
    if not 1 <= version <= VERSION:
        raise FormatError(
            f"{path} has format version {version}, {'newer than' if version > VERSION else 'not'} version {VERSION}, "
            "which this release reads",
            help="upgrade affinec, or compile the spec again",
        )
    if len(stored) != stored_size:
        problem = "truncated" if len(stored) < stored_size else "damaged"
        raise FormatError(f"{path} is {problem}: it has {len(head + stored)} bytes, not {len(head) + stored_size}")
    try:
        body = zlib.decompressobj().decompress(stored, min(size, _MAX_BODY) + 1)
    except zlib.error:
        body = b""
    if len(body) != size or _digest([body], version) != digest:
        raise FormatError(f"{path} is damaged: its content does not match its digest")
    try:
        return _parse(body), digest.hex()
    except (*Reader.MALFORMED, AffinecError, RecursionError, struct.error) as fault:
        raise FormatError(f"{path} is damaged: {type(fault).__name__}: {fault}") from None


def _parse(body: bytes) -> Contents:
    position = _COUNT.size + _COUNT.unpack_from(body)[0]
    header = json.loads(body[_COUNT.size : position])
    arrays = []
    for width, *shape in header["arrays"]:
        differences = np.frombuffer(body, f"<i{width}", math.prod(shape), position)
        arrays.append(np.cumsum(differences, dtype=np.int64).reshape(shape))
        position += differences.nbytes
    reader = Reader(arrays, header["shared"])
    plan = reader.plan(header["plan"])
    endpoints = TransferEndpoints(*map(dict, header["endpoints"]))
    batches, processes = place([(plan, endpoints)])
    flows, routes, links = ([arrays[header[table][key]] for key in keys] for table, keys in _TABLE_KEYS.items())
    flow, start, stop, sender, receiver, kind, wave, size = routes
    addend = np.maximum(kind - _FIRST_ADDEND, -1)
    schedule = Schedule(
        batches=batches,
        flow_of=tuple(arrays[number] for number in header["flow_of"]),
        storages=tuple(map(reader.storage, header["storages"])),
        widths=arrays[header["widths"]],
        processes=processes,
        local_copy_bytes=arrays[header["local_copy_bytes"]],
        budget=StagingBudget(*header["budget"]),
        rounds_per_wave=header["rounds_per_phase"],
        lag=header["lag"],
        depth=header["depth"],
        flows=Flows(*flows),
        routes=Routes(flow, start, stop, sender, receiver, kind == _FORWARD, addend, wave, size),
        links=Links(*links),
    )
    return (
        plan,
        endpoints,
        topology_from_json({**header["topology"], "peer_bandwidth": header.get("peer_bandwidth")}),
        schedule,
    )
