"""A strict stand-in for libcuda that runs the kernel source on the host. It proves logic, and nothing about speed."""

import ctypes
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

from affinec.engines.cuda.compile import kernel_source, macro_options

CALLBACK = ctypes.CFUNCTYPE(None)


def build(folder):
    """Builds the library in `folder` and returns its path, or skips the test."""
    pytest.importorskip("cuda.bindings.driver")
    if not shutil.which("g++"):
        pytest.skip("the stand-in driver needs g++")
    try:
        header = next(file for file in metadata.files("nvidia-cuda-runtime") if file.name == "cuda.h")
    except metadata.PackageNotFoundError:
        pytest.skip("the stand-in driver needs cuda.h, from nvidia-cuda-runtime")
    library, source = Path(folder, "libcuda.so.1"), Path(folder, "kernels.cu")
    source.write_bytes(kernel_source())
    command = [
        *("g++", "-std=c++17", "-O1", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC", "-pthread"),
        *("-fno-semantic-interposition", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic", f"-I{header.locate().parent}"),
        f'-DKERNEL_SOURCE="{source}"',
        *macro_options(),
        *(Path(__file__).with_name("driver.cpp"), "-o", library),
    ]
    subprocess.run(command, check=True)
    return library


def load(path):
    """Makes the library this process's CUDA driver, for good. Call it only in a process started for the purpose."""
    library = ctypes.CDLL(str(path))
    library.stand_in_take_fault.restype = ctypes.c_char_p
    library.stand_in_calls.restype = library.stand_in_allocations.restype = ctypes.c_long
    library.stand_in_enqueue.argtypes = [ctypes.c_void_p, ctypes.c_char_p, CALLBACK]
    library.stand_in_touch.argtypes = [ctypes.c_uint64, ctypes.c_size_t, ctypes.c_bool]
    library.stand_in_touch.restype = ctypes.c_void_p
    return library
