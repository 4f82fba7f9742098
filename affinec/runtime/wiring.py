"""Sets up one process's side of a transfer: it gives each link to a transport, and each message its memory."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from affinec.cluster import host
from affinec.cluster.control import Control
from affinec.cluster.faults import Fault, joint_error
from affinec.cluster.rendezvous import Meeting
from affinec.errors import AffinecError
from affinec.geometry.columns import Bools, Ints, ints, rows_of
from affinec.runtime.bind.binding import Binding, Holdings, Runs
from affinec.runtime.devices import HOST, MOST_THREADS, open_device
from affinec.runtime.transports import TRANSPORTS
from affinec.runtime.transports.base import Lengths, MessageBuffer, Processes, Setup, Transport
from affinec.runtime.transports.choice import TransportChoice, transport_class
from affinec.runtime.transports.nccl import NcclTransport
from affinec.runtime.transports.peer_arena import PeerArenaTransport
from affinec.schedule.expand.process import RECEIVE, SEND
from affinec.schedule.expand.steps import Steps, lay_out_arena

_SPIN = 500e-6  # seconds that a process polls before it sleeps, where its peers answer that fast


def describe(holdings: Holdings, digest: str, transport: str, delta: bool) -> dict[str, Any]:
    """What the others need to know of this process. `summarize` joins these."""
    names = set(holdings.device_names)
    return {
        "program": digest,
        "transport": transport,
        "delta": str(delta),
        "host": host.host_identity(),
        "gpu": open_device(holdings.device_names[0]).identity if len(names) == 1 and HOST not in names else None,
        "devices": " and ".join(sorted(names)),
        "cores": host.usable_cores(),
        "nccl": NcclTransport.version() if HOST not in names else "",
        "lacks": [name for name in TRANSPORTS if not transport_class(name).installed()],
    }


def summarize(notes: list[dict[str, Any]]) -> dict[str, Any]:
    """The notes of all as columns by process, and the faults of those who differ from most."""
    faults = {}
    differences = {"delta": "passes another `delta`", "transport": "asks for another transport"}
    for key, difference in (differences | {"program": "runs another program"}).items():
        values = [note[key] for note in notes]
        usual = Counter(values).most_common(1)[0][0]
        for process, value in enumerate(values):
            if value != usual:
                both = f"it has {value[:12]}, and process {values.index(usual)} has {usual[:12]}"
                faults[process] = f"it {difference}: {both}"
    summary = {key: [note[key] for note in notes] for key in ("devices", "cores", "lacks", "nccl")}
    numbers: dict[str | None, int] = {None: -1}  # far shorter than the identities
    summary |= {key: [numbers.setdefault(note[key], len(numbers)) for note in notes] for key in ("host", "gpu")}
    return summary | {"faults": sorted(faults.items()), "address": notes[0]["address"]}


def refusal(faults: dict[int, str]) -> AffinecError:
    """The error for the faults of some processes. All must know the same ones."""
    return joint_error({process: Fault(fault) for process, fault in faults.items()})


class Wiring:
    """The devices, the transports and the staging of one process. Closing `resources` frees them."""

    def __init__(
        self,
        control: Control,
        holdings: Holdings,
        steps: Steps,
        summary: dict[str, Any],
        resources: contextlib.ExitStack,
        lengths_vary: bool,
    ) -> None:
        self._control, self._mine, self._summary, self._resources = control, holdings.mine, summary, resources
        self.steps, self._bounce_bytes = steps, holdings.bounce_bytes
        self.lengths = Lengths({}, {}, set(), {}) if lengths_vary else None
        self.transports: list[Transport] = []
        self.transport_names: list[str] = []
        self.arena = torch.empty(0, dtype=torch.uint8, device=HOST)
        hosts = ints(summary["host"])
        neighbours = np.bincount(hosts[ints(self._mine.schedule.processes)], minlength=hosts.max() + 1)[hosts]
        cores = ints(summary["cores"]) // np.maximum(neighbours, 1)
        self._processes = Processes(hosts, ints(summary["gpu"]), np.array(summary["devices"]) == HOST, cores)
        self.threads = threads = int(np.clip(cores[control.process], 1, MOST_THREADS))
        opened = {name: open_device(name, threads) for name in set(holdings.device_names)}
        self.devices = opened[holdings.device_names[0]], opened[holdings.device_names[1]]
        self.gpus = [device for device in dict.fromkeys(self.devices) if device.name != HOST]

    @property
    def ordered_on_stream(self) -> bool:
        return any(transport.ordered_on_stream for transport in self.transports)

    @property
    def stages_on_gpu(self) -> bool:
        return any(transport.stages_on_gpu for transport in self.transports)

    def open(self, choice: str, meeting: Meeting, store: dist.Store) -> None:
        """Offers the links to the transport that the user chose, or to each in order."""
        control, links = self._control, self._mine.schedule.links
        address = meeting.address or self._summary["address"] or "127.0.0.1"
        left = np.ones(len(links), dtype=bool)
        possible = TransportChoice(links.sender, links.receiver, self._processes, self._summary)
        for name in TRANSPORTS if choice == "auto" else [choice]:
            kind = transport_class(name)
            if kind.only_if_chosen and choice != name:
                continue
            offered = left & possible.links_for(name)
            if choice == name and not offered.all():
                raise possible.why_not_all(name)
            if possible.differs_in_version(name) and not control.process:
                error = possible.why_not_all(name)
                logging.getLogger("affinec").warning("affinec uses a slower transport: %s", error)
            if not offered.any():
                continue
            own_keys = dist.PrefixStore(name, store)
            setup = Setup(
                control,
                self._mine,
                self.steps,
                self._processes,
                self.devices,
                own_keys,
                meeting.nonce,
                address,
                self._bounce_bytes,
                self.lengths,
            )
            transport = kind(setup, offered)
            self._resources.callback(transport.close)
            if (faults := transport.open()) and choice == name:
                raise refusal(faults)
            if fault := faults.get(control.process):
                message = "affinec uses a slower transport than `%s` on the host of process %d: %s"
                logging.getLogger("affinec").warning(message, name, control.process, fault)
            left &= ~transport.links
            if control.process in transport.processes:
                self.transports.append(transport)
                self.transport_names.append(name)
                self.steps = transport.steps
        # Any other transport waits in a thread, which polling would only hold up.
        if self.transports and all(transport.packs_into_receiver for transport in self.transports):
            control.spin = _SPIN if self._processes.cores[control.process] else 0.0

    def bind(
        self, holdings: Holdings, make_binding: Callable[..., Binding], staged_directions: Sequence[int] = ()
    ) -> Binding:
        """Decides where each message is, builds the copy tables, and hands the transports their memory.

        `make_binding` takes the arguments of `Binding`. No message in one of `staged_directions` is direct.
        """
        steps = self.steps
        link = np.concatenate([messages.link for messages in steps.messages])
        placed, address = np.zeros(len(link), dtype=bool), np.zeros_like(link)
        for transport in self.transports:
            if isinstance(transport, PeerArenaTransport):
                carried = transport.links[link]
                placed[carried], address[carried] = True, transport.addresses[carried]
        with self._control.busy():
            runs = Runs(holdings, steps)
            # A message goes straight from or to its buffer if it is one run there, in memory that its transport takes.
            direct = runs.contiguous & ~placed & (self.ordered_on_stream | runs.on_host)
            direct &= ~np.isin(steps.direction, staged_directions)
            arena, offset = self._staging(~direct & ~placed, not placed.any(), holdings.bounce_bytes)
            address = np.where(placed, address, offset + arena.data_ptr())
            binding = make_binding(holdings, steps, self.devices, ~direct, address, arena.data_ptr())

        @cache  # many messages take turns in a few slots
        def slot(start: int, nbytes: int) -> torch.Tensor:
            return arena[start : start + nbytes]

        def buffers(chosen: Bools) -> list[list[MessageBuffer]]:
            by_step: list[list[MessageBuffer]] = [[] for _ in range(len(steps))]
            # Each process starts with its next neighbour, so that no receiver is everyone's first.
            rows = np.flatnonzero(chosen)
            rows = rows[np.argsort((steps.peer[rows] - self._control.process) % self._control.size)]
            columns = steps.step, steps.peer, direct, offset, steps.nbytes
            for row, step, peer, is_direct, start, nbytes in rows_of(rows, *(column[rows] for column in columns)):
                by_step[step].append(MessageBuffer(peer, runs.bytes_of(row) if is_direct else slot(start, nbytes)))
                self._control.tick()
            return by_step

        for transport in self.transports:
            carried = transport.links[link] & ~placed
            transport.bind(*(buffers(carried & (steps.direction == way)) for way in (SEND, RECEIVE)))
        self.arena = arena
        return binding

    def _staging(self, staged: Bools, reserved: bool, least_bytes: int) -> tuple[torch.Tensor, Ints]:
        """The arena, which is kept from the last binding if it is large enough, and each message's offset in it."""
        for transport in self.transports:
            if transport.arena:
                return transport.arena
        offset, size = lay_out_arena(self._mine, self.steps, staged, reserved)
        if max(size, least_bytes) <= len(self.arena):
            return self.arena, offset
        device = self.gpus[0] if self.gpus else self.devices[0]
        return device.allocate(max(size, least_bytes), on_host=not self.ordered_on_stream), offset
