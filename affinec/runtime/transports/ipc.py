"""Messages between GPU processes of one host, through CUDA IPC: the sender's kernel packs into the receiver's GPU.

Tokens pass between the hosts, and the pipeline waits for the GPU before it gives one. So no event is shared, and no
stream ever waits for another process.
"""

import contextlib
import socket
from typing import Any

from affinec.cluster.threads import in_thread
from affinec.engines.cuda.driver import open_gpu
from affinec.engines.cuda.shared_memory import export_memory, import_memory
from affinec.geometry.columns import Bools, Ints
from affinec.runtime.devices import gpu_ordinal
from affinec.runtime.transports.base import Processes, Setup
from affinec.runtime.transports.one_host import ArenaHandle, OneHostTransport
from affinec.schedule.expand.process import RECEIVE
from affinec.schedule.expand.steps import lay_out_arena

_exported: dict[tuple[bytes, int], int] = {}
"""The arenas of this process, by handle and GPU. CUDA cannot open a handle where it was made, and an engine inside the
trainer's process is a peer like any other."""


class IpcTransport(OneHostTransport):
    needs = "all of a process's buffers on one GPU"
    stages_on_gpu = True

    @staticmethod
    def takes_buffers(processes: Processes, members: Ints) -> Bools:
        return processes.gpu[members] >= 0

    def __init__(self, setup: Setup, links: Bools) -> None:
        super().__init__(setup, links)
        self._device = setup.devices[0]
        self._own: list[int] = []
        self._mapped: list[int] = []
        self._stream: Any = None  # of the run under way

    def make_arena(self) -> tuple[int, Ints, ArenaHandle]:
        offsets, size = lay_out_arena(self.setup.mine, self.steps, self.carried(RECEIVE), reserved=False)
        address, handle = export_memory(open_gpu(gpu_ordinal(self._device)), size)
        self._own.append(address)
        _exported[handle, gpu_ordinal(self._device)] = address
        return address, offsets, ArenaHandle(handle)

    def map_arena(self, handle: ArenaHandle) -> int:
        if address := _exported.get((handle.data, gpu_ordinal(self._device))):
            return address
        self._mapped.append(import_memory(open_gpu(gpu_ordinal(self._device)), handle.data))
        return self._mapped[-1]

    def expect(self, step: int) -> None:
        if not step:
            self._stream = self._device.current_stream()
        super().expect(step)

    def finish(self) -> None:
        self._stream = None

    def release(self, outbound: list[socket.socket], inbound: list[socket.socket]) -> None:
        """An arena must outlive its mappings, and `close` waits for no peer. So a thread waits for them."""
        own, mapped, self._own, self._mapped = self._own, self._mapped, [], []
        device, stream = self._device, self._stream
        for key in [key for key, address in list(_exported.items()) if address in own]:
            del _exported[key]

        def let_go(name: str, addresses: list[int]) -> None:
            for address in addresses:
                with (gpu := open_gpu(gpu_ordinal(device))):
                    gpu.call(name, address)

        def work() -> None:
            with contextlib.ExitStack() as stack:
                for connection in outbound + inbound:
                    stack.enter_context(connection)
                if stream is not None:  # a run has failed, and its kernels may still be queued
                    with device.using(stream):
                        device.synchronize()
                let_go("cuIpcCloseMemHandle", mapped)
                for connection in outbound:
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_WR)  # `close` would not hang up while a forked child lives
                for connection in inbound:
                    _wait_for_hang_up(connection)
                let_go("cuMemFree", own)

        if own or outbound:
            with contextlib.suppress(RuntimeError):  # no thread starts while Python exits, which frees all anyway
                in_thread(work, "release")


def _wait_for_hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.settimeout(None)
        while connection.recv(4096):
            pass
