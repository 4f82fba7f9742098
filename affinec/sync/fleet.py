"""All servers of a sync, on the first trainer: where they find it, and whether each may join."""

import os
import secrets
import socket
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from affinec.cluster import host
from affinec.cluster.calls import Caller
from affinec.cluster.threads import in_thread
from affinec.errors import LimitError
from affinec.ir.layout import LayoutIR, Shape, Tensor
from affinec.sync.checks import check_config, check_patterns, check_tensors
from affinec.sync.group import pack
from affinec.sync.groups import SyncGroups, unpack_needs
from affinec.sync.instalments import DeliveryCompiler
from affinec.sync.quantized import ServedForm, check_alike, files_before_quantizing, served_form
from affinec.sync.server import Server
from affinec.sync.settings import SyncSettings
from affinec.sync.source import TrainerWeights
from affinec.sync.stats import PhaseClock
from affinec.sync.supervisor import MIXED
from affinec.sync.trainer import Trainer


class Fleet:
    # The first server to join settles these.
    groups: SyncGroups
    _first: Server  # whose files say what the tensors are called
    _layout: LayoutIR  # of the trainers' buffers
    _tensors: Mapping[str, Tensor]  # as the servers' loaders expect them
    _listed: str  # the same, packed

    def __init__(
        self, trainer: Trainer, trainers: Caller, settings: SyncSettings, weights: TrainerWeights, hosts: Sequence[str]
    ) -> None:
        """`hosts` are those of the other trainers, if any is elsewhere. An empty one is not known."""
        self._trainer, self.trainers, self.settings, self._weights = trainer, trainers, settings, weights
        self._hosts, self._address, self._secret = list(hosts), "", secrets.token_hex(32)
        self.servers: dict[str, Server] = {}
        self.notes: list[str] = []  # for the user

    def add(self, names: Sequence[str], urls: Sequence[bool], hosts: Sequence[str], clock: PhaseClock) -> list[Server]:
        """If one is refused, none is added."""
        self._listen_for(hosts)
        added = [Server(name, url, self.trainers, self.settings.timeout) for name, url in zip(names, urls, strict=True)]
        try:
            self._on_each(added, "join", partial(self._join, take_over=self.settings.take_over), clock)
            if not self.servers:
                self._declare_tensors(next((server for server in added if server.facts.shapes), added[0]))
            self._on_each(added, "join", self._survey, clock)
            self._reserve_memory([server for server in added if self.prefetches(server)])
        except BaseException:
            for server in added:
                server.leave()
            raise
        for server in added:
            server.cohort = added[0].session if self.settings.options.get("delta") else ""
            self.servers[server.name] = server
        return added

    def join_again(self, server: Server) -> None:
        """For one whose session has ended, as when it was restarted."""
        self.leave(server)
        self._join(server, take_over=False)
        self._survey(server)
        self._reserve_memory([server] if self.prefetches(server) else [])

    def remove(self, server: Server) -> None:
        self.servers.pop(server.name, None)
        self.leave(server)

    def leave(self, server: Server) -> None:
        """Ends its session. Unless it is removed, it joins again in its next update."""
        self.groups.close_those_of(server)
        server.leave()

    def prefetches(self, server: Server) -> bool:
        return self.settings.prefetch or server.described[0]["takes_turns"]

    @staticmethod
    def _on_each(servers: Sequence[Server], phase: str, step: Callable[[Server], None], clock: PhaseClock) -> None:
        def timed(server: Server) -> None:
            with clock.phase(phase, server.name):
                step(server)

        futures = [in_thread(partial(timed, server), "join") for server in servers]
        clock.wait(futures)
        for future in futures:
            future.result()

    def _listen_for(self, hosts: Sequence[str]) -> None:
        """Servers that have joined on loopback join again, if a new one is elsewhere."""
        name, colon, port = (self.settings.address or "").rpartition(":")
        if not (colon and port.isdecimal()):
            name, port = self.settings.address or _address_for([*hosts, *self._hosts]), ""
        if self._address and (name == "127.0.0.1" or not self._address.startswith("127.0.0.1:") or port):
            return
        for server in self.servers.values():
            self.leave(server)
        with host.listen("127.0.0.1") as probe:
            address = f"{name}:{port or probe.getsockname()[1]}"
        self.trainers.call("reach_store", address, self._secret).result()
        self._address = address

    def _join(self, server: Server, take_over: bool) -> None:
        assert self._trainer.store
        trainer = f"process {os.getpid()} on {socket.gethostname()}"
        server.join(
            self._trainer.store, trainer=trainer, address=self._address, take_over=take_over, secret=self._secret
        )
        if server.is_mixed():
            self.notes.append(f"{server.name} says that {MIXED}")

    def _declare_tensors(self, first: Server) -> None:
        self._first = first
        self._layout = self._weights.layout_for(files_before_quantizing(_files_of(first), first.facts.storage))
        check_config(first.name, first.facts, self._weights.config)
        served = self._served_form(first)
        self._tensors = served.tensors()
        self._listed = pack([each[:3] for each in self._tensors.values()])
        compiler = DeliveryCompiler(served, self.trainers.control.size, self.settings.budget, self.settings.topology)
        self.groups = SyncGroups(self.trainers, self.settings, compiler)

    def _served_form(self, server: Server) -> ServedForm:
        return served_form(self._layout, server.name, _files_of(server), server.facts.storage, self.settings.quantize)

    def _survey(self, server: Server) -> None:
        """Raises unless the server runs the trainer's model."""
        check_config(server.name, server.facts, self._weights.config)
        if server is not self._first:
            check_alike(server.name, server.facts.storage, self._first.name, self._first.facts.storage)
            self._served_form(server)
        needs = server.call("survey", self._listed, self._weights.ignore)
        server.needs = [needs[worker] for worker in server.order]
        workers = [unpack_needs(ways[0]) for ways in server.needs]
        self.notes += check_tensors(server.name, server.facts, self._tensors, workers)
        self.notes += check_patterns(server.name, self._weights.unmatched, workers)
        server.is_unchecked = len(server.needs[0]) > 1 and not self.settings.allow_untested

    @staticmethod
    def _reserve_memory(servers: Sequence[Server]) -> None:
        """A process that takes more host memory than there is would be killed."""
        needed = Counter[str]()
        for server in servers:
            answers = server.call("memory_to_prefetch")
            for worker, described in zip(server.order, server.described, strict=True):
                size, available = answers[worker]
                needed[described["host"]] += size
                if needed[described["host"]] > available:
                    raise LimitError(
                        f"to prefetch, the workers on a host of {server.name} need at least "
                        f"{needed[described['host']]:,} bytes of its memory, and {available:,} are available",
                        help="free some, or leave out `prefetch`",
                    )
        for server in servers:
            server.call("reserve")

    def close(self) -> None:
        for server in list(self.servers.values()):  # a run that is interrupted removes them meanwhile
            server.leave()


def _files_of(server: Server) -> dict[str, Shape]:
    return {name: tuple(shape) for name, shape in server.facts.shapes.items()}


def _address_for(hosts: Sequence[str]) -> str:
    """Loopback if all are on this host, else the address on the route to those that are not."""
    for other in hosts:
        own = host.address_towards(other) if other else None
        if own and not host.is_loopback(own):
            return f"[{own}]" if ":" in own else own
    return "127.0.0.1" if all(hosts) else socket.gethostname()
