"""Runs of the real DeepSpeed, FSDP2 and verl's checkpoint manager go on with another size, as if they never stopped."""

import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import affinec
from tests.frameworks.resume import CASES

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    command = [sys.executable, "-W", "ignore", "-m", "tests.frameworks.resume", folder]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    return folder


FAILS_WITH = {
    "two rates at stage 3": "lr=str",
    "stage 2 without load_universal": "Missing key(s)",
    "stage 3 without load_universal": "Missing key(s)",
}


@pytest.mark.parametrize("case", [case for case in CASES if case not in FAILS_WITH])
def test_the_third_step_is_that_of_a_run_that_never_stopped(runs, case):
    resumed = torch.load(runs / f"{case}.pt")
    assert isinstance(resumed, dict), resumed
    wanted = torch.load(runs / f"{CASES[case][0].removesuffix(' universal')}.pt")
    torch.testing.assert_close(resumed["weights"], wanted, rtol=0, atol=1e-5)
    assert resumed["lr"] == pytest.approx(0.01 / 4)


@pytest.mark.parametrize("case", FAILS_WITH)
def test_a_run_that_would_go_on_wrongly_fails(runs, case):
    assert FAILS_WITH[case] in torch.load(runs / f"{case}.pt")


def test_round_robin_gradients_which_universal_checkpoints_get_wrong(runs, tmp_path, capsys):
    name, file = "model.layers.0.self_attn.k_proj.weight", "zero/model.layers.0.self_attn.k_proj.weight/fp32.pt"
    affinec.convert(runs / "zero1 tied", tmp_path / "ours", "deepspeed", optimizer=True)
    assert "`round_robin_gradients`; turn it off" in capsys.readouterr().err
    saved = torch.load(runs / "zero1 tied/global_step2/mp_rank_00_model_states.pt", weights_only=False)["module"][name]
    assert torch.equal(torch.load(tmp_path / "ours" / file)["param"], saved)
    assert not torch.equal(torch.load(runs / "zero1 tied universal/step" / file)["param"], saved)
    with pytest.raises(affinec.FormatError, match="`ds_to_universal` misplaces"):
        affinec.convert(runs / "zero1 tied universal", tmp_path / "model", "hf")


FILES = {
    "zero2 moe": "global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt",
    "zero3 tied": "global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt",
    "zero2 moe universal": "step/zero/model.layers.1.self_attn.o_proj.weight/exp_avg.pt",
    "fsdp2 moe": "__1_0.distcp",
    "verl tied": "global_step_2/actor/optim_world_size_2_rank_1.pt",
    "verl-fsdp1 tied": "global_step_2/actor/optim_world_size_2_rank_1.pt",
}


def flip_a_moment(path):
    """A bit in the last storage that is no mere number. Those of the moments come after those of the weights."""
    data = bytearray(path.read_bytes())
    starts = [at for at in range(len(data)) if data.startswith(b"PK\3\4", at)]
    spans = [(start, stop) for start, stop in itertools.pairwise(starts) if b"/data/" in data[start : start + 99]]
    data[[stop for start, stop in spans if stop - start > 400][-1] - 100] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "is missing": Path.unlink,
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "does not match its CRC": flip_a_moment,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("run", FILES)
def test_a_missing_or_damaged_file_is_named_and_nothing_is_written(runs, tmp_path, run, damage):
    path = shutil.copytree(runs / run, tmp_path / "run") / FILES[run]
    DAMAGE[damage](path)
    with pytest.raises(affinec.FormatError, match=damage) as error:
        affinec.convert(tmp_path / "run", tmp_path / "new", "deepspeed", optimizer=True)
    assert str(path) in str(error.value)
    assert os.listdir(tmp_path) == ["run"]
