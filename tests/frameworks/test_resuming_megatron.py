"""Runs of Megatron-Core's real distributed optimizer go on with other sizes, as if they never stopped."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import affinec
from affinec.formats.registry import open_checkpoint
from tests.checkpoint.training import two_groups
from tests.frameworks.resume_in_megatron import CASES, FORMATS, in_transformers, train_in_torch

pytestmark = pytest.mark.timeout(400)

FLAT, NAMED = FORMATS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    command = [sys.executable, "-W", "ignore", "-m", "tests.frameworks.resume_in_megatron", folder]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    return folder


def weights(folder):
    return load_file(folder / "third/model.safetensors")


@pytest.mark.parametrize("case", CASES)
def test_the_third_step_is_that_of_a_run_that_never_stopped(folder, case):
    resumed, wanted = weights(folder / "cases" / case), weights(folder / "runs" / CASES[case][0])
    torch.testing.assert_close(resumed, wanted, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("run", "kind"), [("dp", "tied"), ("ep", "moe")])
def test_torch_takes_the_third_step_of_a_megatron_run(folder, tmp_path, run, kind):
    optimizer = two_groups(model := in_transformers(kind), lr=5.0)
    assert affinec.load_into(folder / "runs" / run / FLAT, model, optimizer=optimizer).iteration == 2
    train_in_torch(model, optimizer, [2])
    model.save_pretrained(tmp_path / "third")
    torch.testing.assert_close(weights(tmp_path), weights(folder / "runs" / run), rtol=0, atol=1e-5)


@pytest.mark.parametrize("run", ["tp", "ep", "moe tp", "young"])
def test_the_state_with_no_names_is_the_one_that_megatron_saves_with_names(folder, tmp_path, run):
    """In the young run all norms are 1, so that only their order tells their moments apart."""
    flat, named = (affinec.convert(folder / "runs" / run / f, tmp_path / f, "dcp", optimizer=True) for f in FORMATS)
    assert [file.read_bytes() for file in flat.files] == [file.read_bytes() for file in named.files]


def test_equal_norms_get_their_own_moments_in_virtual_stages_too(folder):
    def moments(run):
        optimizer = two_groups(model := in_transformers("untied"))
        affinec.load_into(folder / "runs" / run / FLAT, model, optimizer=optimizer)
        return {name: optimizer.state[each]["exp_avg"] for name, each in model.named_parameters() if each.ndim == 1}

    found, wanted = moments("young stages"), moments("young")
    for name, moment in found.items():  # in bf16 the two runs differ a little, so each must be the nearest
        distances = {other: (each - moment).norm() for other, each in wanted.items() if each.shape == moment.shape}
        assert min(distances, key=distances.get) == name


def test_the_run_keeps_its_arguments_and_its_masters_under_a_cast(folder, tmp_path, capsys):
    for name, dtype in (("f32", None), ("bf16", "bf16")):
        affinec.convert(folder / "runs/tp" / FLAT, tmp_path / name, "torch_dist", optimizer=True, dtype=dtype)
        affinec.convert(tmp_path / name, tmp_path / f"{name} again", "dcp", optimizer=True)
    assert len({(tmp_path / f"{name} again/__0_0.distcp").read_bytes() for name in ("f32", "bf16")}) == 1
    assert {str(dtype) for dtype, _ in open_checkpoint(tmp_path / "bf16").forms(0).values()} == {"bf16"}
    common = torch.load(tmp_path / "bf16/common.pt", weights_only=False)
    assert (common["iteration"], common["opt_param_scheduler"]) == (2, {"num_steps": 8})
    assert common["args"].consumed_train_samples == 8 and common["args"].no_save_rng
    assert "not carried over: each rank's RNG; it starts" in capsys.readouterr().err


def refused(run, tmp_path, words):
    with pytest.raises(affinec.FormatError, match=words):
        affinec.convert(run, tmp_path / "new", "torch_dist", optimizer=True)
    assert not [name for name in os.listdir(tmp_path) if "new" in name]


def test_experts_of_equal_values_are_refused_without_names(folder, tmp_path):
    refused(folder / "runs/young twins" / FLAT, tmp_path, "experts.* have equal values")
    affinec.convert(folder / "runs/young twins" / NAMED, tmp_path / "new", "torch_dist", optimizer=True)


def test_a_state_that_megatron_has_shifted_as_it_saved_it_is_refused(folder, tmp_path):
    refused(folder / "runs/pp" / NAMED, tmp_path, "master weights of .* are other values")


@pytest.mark.parametrize("format", FORMATS)
def test_a_missing_or_damaged_file_is_refused(folder, tmp_path, format):
    run = shutil.copytree(folder / "runs/tp" / format, tmp_path / "run")
    os.truncate(file := run / "__1_0.distcp", file.stat().st_size // 2)
    refused(run, tmp_path, "__1_0.distcp is cut short")
    file.unlink()
    refused(run, tmp_path, "__1_0.distcp is missing")
