"""A fake `ProcessGroupNCCL` with the documented habits of the real one, on a stream of the stand-in and over gloo.

A batch runs after the current stream's work and holds its own stream until the peers take part. It ignores tags,
buffers nothing, and hangs on a dead peer until it is aborted. What would hang or corrupt on NCCL is an error here.
"""

import ctypes
import threading
import traceback
from types import SimpleNamespace

import torch
from torch._C._distributed_c10d import ErrorType

from affinec.cluster.gloo import open_gloo
from tests.engines.cuda.stand_in import CALLBACK, torch_cuda, worker

made = []
mistakes = []


class _Work:
    def __init__(self, stream):
        self._end = stream.record_event()

    def wait(self):
        torch_cuda.current_stream(self._end.ordinal).wait_event(self._end)


class ProcessGroupNCCL:
    @staticmethod
    def Options():
        return SimpleNamespace(config=SimpleNamespace(max_p2p_peers=None))

    def __init__(self, store, rank, size, options):
        self._connect = lambda: open_gloo(store, rank, size, "127.0.0.1", options._timeout.total_seconds())
        self._gloo = self._stream = self._batch = None
        self._callbacks = []
        self.config = options.config
        self._changed = threading.Condition()
        self.aborted, self.error = False, ErrorType.SUCCESS
        self.batches = []  # the (sends?, peer) pairs of each
        self.before_batch = lambda: None
        made.append(self)

    def allreduce(self, tensors):
        ordinal = torch_cuda.ordinal_of(tensors[0])
        torch_cuda.require_current(ordinal)
        self._gloo, self._stream = self._connect(), torch_cuda.Stream(ordinal)
        return _Work(self._stream)

    def _start_coalescing(self):
        assert self._batch is None, "a batch is still open"
        self._batch = []

    def send(self, tensors, peer, tag):
        self._add(True, *tensors, peer)

    def recv(self, tensors, peer, tag):
        self._add(False, *tensors, peer)

    def _add(self, sends, tensor, peer):
        assert self._gloo, "a communicator's first call must include all ranks"
        assert tensor.dtype == torch.uint8 and tensor.is_contiguous()
        assert torch_cuda.ordinal_of(tensor) == self._stream.ordinal, "the tensor is not on the communicator's GPU"
        if self.aborted:
            raise RuntimeError("NCCL communicator was aborted")
        self._batch.append((sends, peer, tensor.data_ptr(), len(tensor)))

    def _end_coalescing(self):
        batch, self._batch = self._batch, None
        if not batch:
            return None
        stream = self._stream
        torch_cuda.require_current(stream.ordinal)
        self.batches.append({(sends, peer) for sends, peer, _, _ in batch})
        stream.wait_event(torch_cuda.current_stream(stream.ordinal).record_event())
        self._callbacks.append(CALLBACK(lambda: self._kernel(batch)))
        with torch_cuda.open_gpu(stream.ordinal):
            worker.library.stand_in_enqueue(stream.cuda_stream, b"NCCL", self._callbacks[-1])
        return _Work(stream)

    def _kernel(self, batch):
        try:
            self.before_batch()
            places = [worker.library.stand_in_touch(address, size, not sends) for sends, _, address, size in batch]
            if all(places) and not self.aborted:
                self._exchange(batch, places)
        except Exception:
            mistakes.append(traceback.format_exc())

    def _exchange(self, batch, places):
        # Each message starts with its size.
        letters = [torch.full((8 + size,), 0xEE, dtype=torch.uint8) for *_, size in batch]
        for (sends, _, _, size), place, letter in zip(batch, places, letters, strict=True):
            if sends:
                letter[:8].view(torch.int64).fill_(size)
                ctypes.memmove(letter.data_ptr() + 8, place, size)
        finished = []

        def carry():
            try:
                operations = [(self._gloo.send if sends else self._gloo.recv, peer) for sends, peer, _, _ in batch]
                for work in [post([letter], peer, 0) for (post, peer), letter in zip(operations, letters, strict=True)]:
                    work.wait()
            except RuntimeError:
                return
            with self._changed:
                finished.append(True)
                self._changed.notify_all()

        threading.Thread(target=carry, daemon=True).start()
        with self._changed:
            self._changed.wait_for(lambda: finished or self.aborted)
        for (sends, _, _, size), place, letter in zip(batch, places, letters, strict=True):
            if finished and not sends:
                assert letter[:8].view(torch.int64).item() == size, "the two ends of a message differ in size"
                ctypes.memmove(place, letter.data_ptr() + 8, size)

    def get_error(self):
        return self.error

    def abort(self):
        with self._changed:
            self.aborted = True
            self._changed.notify_all()
