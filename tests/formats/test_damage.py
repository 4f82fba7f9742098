"""Damage that the files themselves show: a member's CRC, and a file's record of its rank."""

import random
import shutil
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import affinec
from affinec.errors import AffinecError, FormatError
from affinec.formats.crcs import MemberCrcs
from affinec.formats.inputs import InputFile
from affinec.layouts.presets.specs import config_tensors
from tests.checkpoint.imitations import save_mp_rank, save_zero
from tests.layouts.presets import zoo
from tests.trainers import EXPERTS, SIZES

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

CONFIG = {"model_type": "llama", **SIZES}


def flip_a_bit(folder, value):
    """In the one file that has an f32 value."""
    wanted = value.numpy().tobytes()
    (path,) = [path for path in folder.rglob("*") if path.is_file() and wanted in path.read_bytes()]
    path.write_bytes(path.read_bytes().replace(wanted, bytes([wanted[0] ^ 1]) + wanted[1:]))


@pytest.mark.parametrize("seed", range(40))
def test_a_member_is_judged_as_by_zlib_whatever_the_order_and_overlap_of_the_reads(seed):
    rng = random.Random(seed)
    data = bytearray(rng.randbytes(rng.choice([40, 70000])))
    cuts = sorted(rng.sample(range(len(data)), 6))
    members, crcs = list(zip(cuts[::2], cuts[1::2], strict=True)), MemberCrcs(Path("file"))
    for start, stop in members:
        crcs.expect("member", start, stop - start, zlib.crc32(data[start:stop]))
    start, stop = rng.choice(members)
    data[rng.randrange(start, stop)] ^= seed % 2 << rng.randrange(8)
    unread, raised = set(range(start, stop)), False
    for _ in range(60):
        low = max(0, rng.randrange(-len(data) // 4, len(data)))
        high = min(len(data), low + rng.randrange(len(data) // 3))
        unread.difference_update(range(low, high))
        try:
            crcs.saw(low, memoryview(data)[low:high])
        except FormatError:
            raised = True
        assert raised == bool(seed % 2 and not unread)


SAVERS = {
    "zip": lambda folder, tensors: torch.save(tensors, folder / "pytorch_model.bin"),
    "transposed": lambda folder, tensors: torch.save(
        {name: each.t().contiguous().t() for name, each in tensors.items()}, folder / "pytorch_model.bin"
    ),
    "dcp": lambda folder, tensors: dcp.save(tensors, checkpoint_id=folder),
    "zero 2": lambda folder, tensors: save_zero(folder / "global_step1", tensors, 2),
    "zero 3": lambda folder, tensors: save_zero(folder / "global_step1", tensors, 3),
}


@pytest.mark.parametrize("format", SAVERS)
def test_a_flipped_bit_stops_a_conversion_and_a_load(tmp_path, format):
    torch.manual_seed(0)
    tensors = {"b": torch.randn(7), "w": torch.randn(503, 601)}  # large enough to be mapped, and padded by ZeRO
    (folder := tmp_path / "in").mkdir()
    SAVERS[format](folder, tensors)
    affinec.load_into(folder, loaded := {name: torch.empty_like(each) for name, each in tensors.items()})
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    flip_a_bit(folder, tensors["w"][-1, -1])
    with pytest.raises(FormatError, match="does not match its CRC"):
        affinec.convert(folder, tmp_path / "out", to="fsdp:dp=2")
    assert not (tmp_path / "out").exists()
    with pytest.raises(AffinecError, match="does not match its CRC"):
        affinec.load_into(folder, loaded)


def test_checking_reads_no_byte_twice(tmp_path, monkeypatch):
    torch.save({"w": torch.randn(1000, 1000)}, tmp_path / "pytorch_model.bin")
    sizes, fill = [], InputFile.fill
    monkeypatch.setattr(InputFile, "fill", lambda *given: (sizes.append(len(given[-1])), fill(*given)))
    affinec.convert(tmp_path / "pytorch_model.bin", tmp_path / "out", to="hf")
    assert 4_000_000 <= sum(sizes) < 4_010_000


def test_a_file_with_no_crcs_is_read(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(3)}, tmp_path / "w.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    affinec.convert(tmp_path / "w.pt", tmp_path / "out", to="hf")
    assert load_file(tmp_path / "out" / "model.safetensors")["w"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("stage", [2, 3])
def test_a_zero_file_under_another_rank_s_name_is_refused(tmp_path, stage):
    save_zero(tmp_path / "in", {"w": torch.arange(12.0)}, stage)
    shutil.copy(*(tmp_path / "in" / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (2, 1)))
    with pytest.raises(FormatError, match="saved as the file of rank 2, and has the name of rank 1"):
        affinec.convert(tmp_path / "in", tmp_path / "out", to="hf")


def test_parameters_that_zero_3_did_not_save_are_refused(tmp_path):
    save_zero(tmp_path / "in", {"w": torch.arange(12.0)}, 3)
    states = torch.load(path := tmp_path / "in" / "zero_pp_rank_0_mp_rank_00_model_states.pt", weights_only=False)
    torch.save(states | {"module": states["module"] | {"untrained": torch.empty(0)}}, path)
    with pytest.raises(FormatError, match="no values for `untrained`"):
        affinec.convert(tmp_path / "in", tmp_path / "out", to="hf")
    affinec.convert(tmp_path / "in", tmp_path / "out", to="hf", prefix="", ignore="untrained")  # as it advises
    assert list(load_file(tmp_path / "out" / "model.safetensors")) == ["w"]


@pytest.mark.parametrize(
    ("ranks", "fault"),
    [
        ([0, 1, 4, 5], None),
        ([0, 0, 0, 0], None),  # as a converter writes them
        ([1, 0, 4, 5], "saved by process 1"),
        ([4, 5, 0, 1], "saved by process 0"),
        ([0, 0, 0, 0], "has the same tensors as"),
    ],
)
def test_mp_rank_files_must_be_in_their_own_folders(tmp_path, ranks, fault):
    weights = {name: torch.randn(shape) for name, (_, shape) in config_tensors(CONFIG).items()}
    held = zoo.reshard(CONFIG, {0: weights}, "hf", "megatron:tp=2,pp=2", zoo.forms(weights))
    for number, rank in enumerate(ranks):
        shards = held[2 if number == 3 and "same" in str(fault) else number]
        save_mp_rank(tmp_path / "in" / f"mp_rank_0{number % 2}_00{number // 2}", [shards], rank=rank)
    if fault:
        with pytest.raises(FormatError, match=fault):
            affinec.convert(tmp_path / "in", tmp_path / "out", to="hf", config=CONFIG)
    else:
        affinec.convert(tmp_path / "in", tmp_path / "out", to="hf", config=CONFIG)
        torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), weights, rtol=0, atol=0)


def test_the_expert_ranks_of_a_dense_stage_may_be_alike(tmp_path):
    config = CONFIG | EXPERTS | {"model_type": "qwen3_moe", "mlp_only_layers": [0]}
    weights = {name: torch.randn(shape) for name, (_, shape) in config_tensors(config).items()}
    for rank, shards in zoo.reshard(config, {0: weights}, "hf", "megatron:pp=2,ep=3", zoo.forms(weights)).items():
        save_mp_rank(tmp_path / "in" / f"mp_rank_00_00{rank // 3}_00{rank % 3}", [shards], rank=rank)
    affinec.convert(tmp_path / "in", tmp_path / "out", to="hf", config=config)
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), weights, rtol=0, atol=0)
