"""How the transfer checks get at GPU memory: through torch on a GPU, and through the fakes on the stand-in.

`write` and `offload` are queued on the current stream and land late. `read` waits for no stream. So a run that starts
too early or returns too early gives wrong bytes.
"""

import contextlib
import gc
from types import SimpleNamespace

import torch
import torch.distributed as dist

from affinec.runtime import cuda_device, devices
from affinec.runtime.transports import gloo
from tests.engines.cuda.stand_in import torch_cuda, torch_nccl, worker


def _bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8)


class _Kit:
    def gpu(self, further=0):
        """This process's GPU, or another."""
        return f"cuda:{(dist.get_rank() + further) % self.gpus}"

    def place(self, tensors, device):
        placed = {name: self.empty(tensor, device) for name, tensor in tensors.items()}
        self.fill(placed, tensors)
        return placed

    def empty(self, like, device):
        if device == "cpu" or not like.numel():
            return torch.empty_like(like)
        return self._allocate(like.nbytes, device).view(like.dtype).view(like.shape)

    def fill(self, placed, tensors):
        for name, tensor in tensors.items():
            if devices.device_name(placed[name]) == "cpu":
                placed[name].copy_(tensor)
            else:
                self.write(_bytes(placed[name]), _bytes(tensor))

    def fetch(self, placed):
        return {
            name: tensor
            if devices.device_name(tensor) == "cpu"
            else self.read(_bytes(tensor)).view(tensor.dtype).view(tensor.shape)
            for name, tensor in placed.items()
        }

    @contextlib.contextmanager
    def new_streams(self):
        """Makes a new stream the current one of each GPU in use, and leaves the thread's device as it is."""
        home = self.cuda.current_device()
        with contextlib.ExitStack() as stack:
            for ordinal in {torch.device(self.gpu(further)).index for further in (0, 1)}:
                stack.enter_context(self.cuda.device(ordinal))
                stack.enter_context(self.cuda.stream(self.cuda.Stream(ordinal)))
            with self.cuda.device(home):
                yield


class RealKit(_Kit):
    cuda = torch.cuda

    def set_up(self):
        self.gpus = torch.cuda.device_count()

    def _allocate(self, nbytes, device):
        return torch.empty(nbytes, dtype=torch.uint8, device=device)

    def write(self, target, source):
        with torch.cuda.device(target.device):
            torch.cuda._sleep(2_000_000)
            target.copy_(source.pin_memory(), non_blocking=True)

    def read(self, tensor):
        with torch.cuda.stream(torch.cuda.Stream(tensor.device, priority=-1)):
            return tensor.cpu()

    def offload(self, tensor):
        return tensor.to("cpu", non_blocking=True)

    def faults(self):
        return []


class _WatchedGloo(gloo.GlooTransport):
    """Tells the stand-in that a posted receive may write its pinned memory at once."""

    def bind(self, sends, receives):
        super().bind(sends, receives)
        self.inbox, self.stream = receives, torch_cuda.Stream(0)

    def expect(self, step):
        for _, data in self.inbox[step]:
            if data.untyped_storage().data_ptr() in torch_cuda.pinned:
                torch_cuda.call(0, "cuMemcpyAsync", *[data.data_ptr()] * 2, len(data), self.stream.cuda_stream)
                self.stream.synchronize()
        super().expect(step)


class StandInKit(_Kit):
    cuda = torch_cuda
    gpus = 2

    def __init__(self, library):
        self._library = library

    def set_up(self):
        """Changes this process for good."""
        worker.adopt(self._library)
        cuda_device.cuda = torch_cuda
        cuda_device.torch = SimpleNamespace(device=torch.device, uint8=torch.uint8, empty=torch_cuda.empty)
        devices.device_name, gloo.GlooTransport = torch_cuda.device_name, _WatchedGloo
        dist.is_nccl_available, dist.ProcessGroupNCCL = lambda: True, torch_nccl.ProcessGroupNCCL
        torch.cuda.nccl.version = lambda: (2, 29, 7)

    def _allocate(self, nbytes, device):
        return torch_cuda.empty(nbytes, torch.uint8, device)

    def write(self, target, source):
        ordinal = torch_cuda.ordinal_of(target)
        stream = torch_cuda.current_stream(ordinal).cuda_stream
        torch_cuda.call(ordinal, "cuMemcpyHtoDAsync", target.data_ptr(), source.data_ptr(), len(source), stream)

    def read(self, tensor):
        ordinal, result = torch_cuda.ordinal_of(tensor), torch.empty_like(tensor)
        stream = torch_cuda.Stream(ordinal).cuda_stream
        torch_cuda.call(ordinal, "cuMemcpyDtoHAsync", result.data_ptr(), tensor.data_ptr(), len(tensor), stream)
        return result

    def offload(self, tensor):
        ordinal, pinned = torch_cuda.ordinal_of(tensor), torch_cuda.empty(tensor.nbytes, torch.uint8, "cpu", True)
        stream = torch_cuda.current_stream(ordinal).cuda_stream
        torch_cuda.call(ordinal, "cuMemcpyAsync", pinned.data_ptr(), tensor.data_ptr(), tensor.nbytes, stream)
        return pinned.view(tensor.dtype).view(tensor.shape)

    def faults(self):
        """Runs all that is still queued, which must touch nothing that was freed."""
        gc.collect()
        for ordinal in range(self.gpus):
            with contextlib.suppress(Exception):
                torch_cuda.call(ordinal, "cuCtxSynchronize")
        found = [worker.take_fault(), *torch_nccl.mistakes]
        torch_nccl.mistakes.clear()
        return list(filter(None, found))
