"""Messages through NIXL, over RDMA where there is any: the sender packs in its own arena, and writes to the receiver's.

Tokens are NIXL's notifications. That of a full slot goes with the write, and arrives after its last byte.

NIXL's progress thread is not used: by default it spins, and it has no CUDA context. So bytes move over TCP, and tokens
anywhere, only while a process polls, which it does in every wait. That is enough, since a process that owes a peer
anything is itself waiting for that write to finish, or for its token.
"""

import contextlib
import importlib
import importlib.util
import logging
import os
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from affinec.cluster.control import first_line
from affinec.cluster.threads import in_thread
from affinec.engines.cuda.driver import open_gpu
from affinec.engines.cuda.shared_memory import PlainMemory
from affinec.geometry.columns import Bools, Ints
from affinec.runtime.devices import HOST, gpu_ordinal
from affinec.runtime.transports.base import Setup
from affinec.runtime.transports.peer_arena import PeerArenaTransport
from affinec.schedule.expand.process import RECEIVE, SEND
from affinec.schedule.expand.steps import lay_out_arena

_SPIN, _LOOK = 2e-3, 1e-3  # seconds: a wait polls without a pause at first, and then at this interval

_OFFER, _ACCEPTED, _FREE, _FULL = range(4)
_TOKEN = struct.Struct("<Bqq")
"""A kind and two numbers. `_FULL` has the message's number on its link, and its length. `_OFFER` has how many slots
start out free and the receiver's GPU or -1, and then each slot's address."""


def _new_agent(name: str) -> Any:
    nixl = importlib.import_module("nixl")
    if "NIXL_LOG_LEVEL" not in os.environ:
        logging.getLogger("nixl").setLevel(logging.WARNING)  # or each agent prints two lines
    config = nixl.nixl_agent_config(enable_prog_thread=False, backends=["UCX"])
    return nixl.nixl_agent(name, config)


def _ucx_settings() -> str:
    """For error messages. NIXL's own errors are bare codes, and these two variables are their usual cause."""
    names = "UCX_TLS", "UCX_NET_DEVICES"
    return "with " + " and ".join(
        f"{name}={os.environ[name]}" if name in os.environ else f"no {name}" for name in names
    )


def _memory_at(address: int, nbytes: int, gpu: int) -> tuple[list[tuple[int, int, int]], str]:
    return [(address, nbytes, max(gpu, 0))], "DRAM" if gpu < 0 else "VRAM"


class _Write(NamedTuple):
    peer: int
    request: Any


class _Mailbox:
    """A process's agent, and the tokens that have come. Not thread-safe. NIXL's errors have no common class."""

    def __init__(self, nonce: str, process: int, address: int, nbytes: int, gpu: int) -> None:
        self._prefix, self._gpu = f"affinec-{nonce}-", gpu
        self._agent = _new_agent(f"{self._prefix}{process}")
        ((_, _, device),), kind = _memory_at(address, nbytes, gpu)
        self._registered = self._agent.register_memory([(address, nbytes, device, "")], kind)
        self.offers: dict[int, tuple[int, int, Ints]] = {}
        self.accepted: set[int] = set()
        self.free = Counter[int]()
        self.full: dict[tuple[int, int], int] = {}  # lengths, by peer and number: a short write may overtake a long one
        self.writes: dict[int, _Write] = {}  # those under way, by message

    def metadata(self) -> bytes:
        return self._agent.get_agent_metadata()

    def meet(self, metadata: bytes) -> None:
        self._agent.add_remote_agent(metadata)

    def give(self, peer: int, token: bytes) -> None:
        self._agent.send_notif(f"{self._prefix}{peer}", token)

    def write(self, message: int, peer: int, read: int, slot: int, nbytes: int, token: bytes) -> None:
        agent, places = self._agent, ((read, self._gpu), (slot, self.offers[peer][1]))
        here, there = (agent.get_xfer_descs(*_memory_at(address, nbytes, gpu)) for address, gpu in places)
        self.writes[message] = _Write(peer, agent.initialize_xfer("WRITE", here, there, f"{self._prefix}{peer}", token))
        agent.transfer(self.writes[message].request)

    def finish_write(self, message: int) -> None:
        """Forgets it if it is done. NIXL sends its token only from here."""
        request = self.writes[message].request
        if (state := self._agent.check_xfer_state(request)) == "ERR":
            raise ConnectionError("a write failed")
        if state == "DONE":
            del self.writes[message]
            request.release()

    def has_written(self, message: int) -> bool:
        return message not in self.writes

    def read_tokens(self) -> None:
        for name, tokens in self._agent.get_new_notifs().items():
            peer = int(name.removeprefix(self._prefix))
            for token in tokens:
                kind, first, second = _TOKEN.unpack_from(token)
                if kind == _FULL:
                    self.full[peer, first] = second
                elif kind == _FREE:
                    self.free[peer] += 1
                elif kind == _OFFER:
                    self.offers[peer] = first, second, np.frombuffer(token[_TOKEN.size :], "<i8")
                else:
                    self.accepted.add(peer)

    def close(self) -> None:
        for write in self.writes.values():
            with contextlib.suppress(Exception):
                write.request.release()
        self.writes.clear()
        with contextlib.suppress(Exception):
            self._agent.deregister_memory(self._registered)
        del self._agent


class _NixlLink:
    """Either end of a link. `messages` are its rows of the steps."""

    def __init__(self, transport: "NixlTransport", peer: int, messages: Ints) -> None:
        self._transport, self._mailbox, self.peer = transport, transport.mailbox, peer
        self._first, self._count, self._taken = int(messages[0]), len(messages), 0

    def give_free(self) -> None:
        self._transport.with_peer(self.peer, self._mailbox.give, self.peer, _TOKEN.pack(_FREE, 0, 0))

    def take_free(self) -> None:
        self._transport.poll_until(lambda: self._mailbox.free[self.peer], self.peer)
        self._mailbox.free[self.peer] -= 1

    def give_full(self, message: int, length: int | None) -> None:
        transport, number = self._transport, message - self._first
        length = int(transport.steps.nbytes[message]) if length is None else length
        read, slot = int(transport.addresses[message]), int(self._mailbox.offers[self.peer][2][number])
        token = _TOKEN.pack(_FULL, number, length)
        transport.with_peer(self.peer, self._mailbox.write, message, self.peer, read, slot, max(length, 1), token)

    def take_full(self, step: int) -> int:
        key, self._taken = (self.peer, self._taken), (self._taken + 1) % self._count
        self._transport.poll_until(lambda: key in self._mailbox.full, self.peer)
        return self._mailbox.full.pop(key)


class NixlTransport(PeerArenaTransport):
    library, how_to_install = "NIXL", "run `pip install 'affinec[nixl]'`"
    only_if_chosen = True

    mailbox: _Mailbox

    @staticmethod
    def installed() -> bool:
        return importlib.util.find_spec("nixl") is not None

    def __init__(self, setup: Setup, links: Bools) -> None:
        super().__init__(setup, links)
        self.stages_on_gpu = bool(setup.processes.gpu[self.control.process] >= 0)
        self._device = next((each for each in setup.devices if each.name != HOST), setup.devices[0])
        self._gpu = gpu_ordinal(self._device) if self.stages_on_gpu else -1
        self._all_greeted = threading.Event()
        self._polling: Future[None] | None = None

    def open(self) -> dict[int, str]:
        if self.setup.processes.on_host[self.processes].all():
            self.cut_into_fragments()
        member = self.control.process in self.processes
        with self.control.busy():
            fault = self._make_arena() if member else None
        if faults := self.control.agree(fault):
            return faults
        if member:
            self._metadata = self.control.call(partial(self._swap_metadata, self.mailbox.metadata()), "use the store")
            self._greet()
        self.control.agree()
        if member:
            self._stop_polling()
            self._add_links()
        return {}

    def _make_arena(self) -> str | None:
        """Returns the fault, if any."""
        setup, device = self.setup, self._device
        offsets, size = lay_out_arena(setup.mine, self.steps, np.ones(len(self.steps.step), bool), reserved=False)
        size = max(size, setup.bounce_bytes)
        if self.stages_on_gpu:
            memory = torch.as_tensor(PlainMemory(open_gpu(self._gpu), size), device=device.name)
        else:
            memory = device.allocate(size, on_host=True)
        self.arena, self.addresses = (memory, offsets), memory.data_ptr() + offsets
        try:
            with device.using(device.current_stream()):
                self.mailbox = _Mailbox(setup.nonce, self.control.process, memory.data_ptr(), len(memory), self._gpu)
        except Exception as error:
            return f"it cannot start NIXL ({first_line(error)}), {_ucx_settings()}"
        return None

    def _swap_metadata(self, own: bytes) -> list[bytes]:
        store = self.setup.store.clone()
        store.set(str(self.control.process), own)
        return [store.get(str(peer)) for peer in np.unique(self.steps.peer).tolist()]

    def _exchange_offers(self, greeted: Future[None]) -> None:
        """Each receiver offers its slots, and each sender accepts. That also makes the connections, both ways.

        A peer may need this process to poll after it has all its own tokens, so it goes on until it is told to stop.
        """
        mailbox, received = self.mailbox, self.messages_by_peer(RECEIVE)
        awaited = set(self.messages_by_peer(SEND))
        with self._device.using(self._device.current_stream()):
            for metadata in self._metadata:
                mailbox.meet(metadata)
            for peer, messages in received.items():
                offer = _TOKEN.pack(_OFFER, self.free_at_start(messages), self._gpu)
                mailbox.give(peer, offer + self.addresses[messages].astype("<i8").tobytes())
            while not self._all_greeted.wait(_LOOK):
                mailbox.read_tokens()
                for peer in awaited & mailbox.offers.keys():
                    mailbox.give(peer, _TOKEN.pack(_ACCEPTED, 0, 0))
                    awaited.remove(peer)
                if not greeted.done() and not awaited and mailbox.accepted == received.keys():
                    greeted.set_result(None)

    def _greet(self) -> None:
        greeted: Future[None] = Future()
        polling = self._polling = in_thread(partial(self._exchange_offers, greeted), "nixl")

        def wait() -> None:
            futures.wait([greeted, polling], return_when=futures.FIRST_COMPLETED)
            if polling.done():
                raise ConnectionError(first_line(polling.exception()))

        self.control.call(wait, f"reach its peers through NIXL, {_ucx_settings()}")

    def _stop_polling(self) -> None:
        self._all_greeted.set()
        if self._polling:
            self._polling.exception()

    def _add_links(self) -> None:
        for peer, messages in self.messages_by_peer(SEND).items():
            self.add_outbound(_NixlLink(self, peer, messages), messages, self.mailbox.offers[peer][0])
        for peer, messages in self.messages_by_peer(RECEIVE).items():
            self.add_inbound(_NixlLink(self, peer, messages), messages)
            self.takes_late_writes = True  # within a host UCX writes by address, whether that is registered or not

    def with_peer(self, peer: int, call: Callable[..., None], *arguments: object) -> None:
        """Calls the mailbox, and reports an error as trouble with this peer."""
        try:
            return call(*arguments)
        except Exception as error:
            reason = first_line(error)  # the error itself would keep the agent alive
        self.control.suspect([peer], f"process {self.control.process} lost its connection to process {peer}: {reason}")

    def poll_until(self, done: Callable[[], object], peer: int) -> None:
        """Moves all writes and tokens on, and watches the peers. The data's path can fail alone, hence a deadline."""
        control, mailbox, start = self.control, self.mailbox, time.monotonic()

        def poll(seconds: float) -> bool:
            self.with_peer(peer, mailbox.read_tokens)
            for message, write in list(mailbox.writes.items()):
                self.with_peer(write.peer, mailbox.finish_write, message)
            if done() or time.monotonic() > start + seconds:
                return True
            os.sched_yield()  # the peer may be on this very core
            return False

        control.wait(partial(poll, _SPIN), 0)
        control.wait(lambda: done() or poll(control.timeout), _LOOK)
        if not done():
            waited = f"waited {control.timeout:g} s for process {peer} through NIXL"
            control.suspect([peer], f"process {control.process} {waited}")

    def wait(self, step: int) -> None:
        super().wait(step)
        for link, message in self._sends.get(step, ()):
            self.poll_until(partial(self.mailbox.has_written, message), link.peer)

    def close(self) -> None:
        self._stop_polling()
        if mailbox := self.__dict__.pop("mailbox", None):
            mailbox.close()
        super().close()
