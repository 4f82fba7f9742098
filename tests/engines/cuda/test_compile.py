"""The kernel source under NVRTC, and the cache of cubins. Neither needs a driver."""

import re
import sys

import pytest

from affinec.engines.cuda import compile as cuda_compile
from affinec.engines.cuda.compile import build, cached_build, kernel_source, options_for
from affinec.engines.cuda.driver import check_driver
from affinec.errors import TransferError

pytest.importorskip("cuda.bindings.nvrtc")

SMALL = b'extern "C" __global__ void k(int *p) { *p = 1; }'


@pytest.mark.parametrize("capability", [80, 90, 100, 120])
def test_the_kernels_compile_to_exact_arithmetic_and_wide_accesses_with_no_spills(capability):
    cubin, ptx, log = build(kernel_source(), [*options_for(capability), "--ptxas-options=-v"])
    assert cubin.startswith(b"\x7fELF")
    assert "warning" not in log
    assert re.findall(rf"entry function '(\w+)' for 'sm_{capability}'", log) == [
        "run_merges",
        "run_scales",
        "run_blocks",
        "sum_hashes",
        "run_copies",
    ]
    assert re.findall(r"(\d+) bytes (?:stack frame|spill)", log) == ["0"] * 15
    # Four in a move, 8 + 4 + 2 in transposes, and one for each 16 bytes of a converted vector: 2 + 1 + 1 of f32, f16
    # and bf16, and 2 + 1 of f64 and f32.
    # `run_blocks` has the four of a vector again.
    assert len(re.findall(r"st\.global\.(?:v4\.[ubf]32|v2\.[ubf]64)", ptx)) >= 25 + 4
    for kernel, least in zip(ptx.split(".entry")[1:], (32, 14, 4, 0, 0), strict=True):
        assert len(re.findall(r"ld\.global\.(?:v4\.[ubf]32|v2\.[ubf]64)", kernel)) >= least
    assert set(re.findall(r"\b((?:div|rcp)\S*)\.f32", ptx)) == {"div.rn", "rcp.rn"}
    assert set(re.findall(r"\b(?:ld|st)\.(\w+)", ptx)) == {"global", "param"}
    # ptxas may fuse an add and a multiply unless they name their rounding.
    copies, _, merges = ptx.partition(".entry run_merges")
    assert set(re.findall(r"\b((?:add|mul|fma|mad)\S*)\.f(?:32|64)", copies)) == {"add.rn", "mul.rn"}
    assert set(re.findall(r"\b((?:add|mul|fma|mad)\S*)\.f64", merges)) == {"fma.rn", "mul.rn"}
    assert ".ftz" not in ptx


def test_an_unknown_device_gets_the_nearest_cubin_that_runs_on_it_or_an_error():
    assert options_for(99) == options_for(90)
    with pytest.raises(TransferError, match="sm_60"):
        options_for(60)


def test_a_driver_need_only_be_as_new_as_nvrtcs_major_version():
    for driver, nvrtc in [(12000, 12), (13000, 12), (13000, 13)]:
        check_driver(driver, nvrtc)
    with pytest.raises(TransferError, match=r"(?s)CUDA 12\.8.*needs 13\.0.*driver 580.*affinec\[cuda12\]"):
        check_driver(12080, 13)


def test_a_compile_error_shows_the_log():
    with pytest.raises(TransferError, match="no_such_type"):
        build(b"no_such_type x;", options_for(90))


def test_missing_bindings_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    with pytest.raises(TransferError, match=r"affinec\[cuda\]"):
        options_for(90)


@pytest.fixture
def builds(monkeypatch):
    made = []
    monkeypatch.setattr(cuda_compile, "build", lambda *arguments: made.append(build(*arguments)) or made[-1])
    return made


def test_the_cache_is_private_and_keyed_by_source_options_and_version(tmp_path, builds, monkeypatch):
    folder = tmp_path / "a" / "cache"
    assert cached_build(SMALL, options_for(90), folder) == cached_build(SMALL, options_for(90), folder)
    assert len(builds) == 1
    assert folder.stat().st_mode & 0o077 == 0
    cached_build(SMALL.replace(b"1", b"2"), options_for(90), folder)
    cached_build(SMALL, options_for(80), folder)
    real = cuda_compile._nvrtc
    monkeypatch.setattr(cuda_compile, "_nvrtc", lambda *call: [99, 0] if call == ("nvrtcVersion",) else real(*call))
    cached_build(SMALL, options_for(90), folder)
    assert len(builds) == len(list(folder.iterdir())) == 4


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_cubin_is_replaced(tmp_path, builds, damage):
    cubin = cached_build(SMALL, options_for(90), tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cached_build(SMALL, options_for(90), tmp_path) == cached_build(SMALL, options_for(90), tmp_path) == cubin
    assert len(builds) == 2


def test_a_cache_that_cannot_be_used_is_no_error(tmp_path, builds):
    cubin = cached_build(SMALL, options_for(90), tmp_path)
    (path,) = tmp_path.iterdir()
    tmp_path.chmod(0o777)
    assert cached_build(SMALL, options_for(90), tmp_path) == cubin
    assert len(builds) == 2, "a folder that others can write to was trusted"
    tmp_path.chmod(0o700)
    assert cached_build(SMALL, options_for(90), path / "under a file") == cubin
    path.unlink()
    path.mkdir()
    assert cached_build(SMALL, options_for(90), tmp_path) == cubin
    assert list(tmp_path.iterdir()) == [path]
