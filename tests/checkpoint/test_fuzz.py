"""The pickle and zip readers on seeded damage: an error of ours or a sound result, in bounded time and memory."""

import io
import os
import pickle
import random
import tracemalloc
import zipfile

import pytest
import torch

from affinec.errors import AffinecError, FormatError
from affinec.formats import archives
from affinec.formats.archive_output import tensor_archive
from affinec.formats.inputs import InputFiles
from affinec.formats.pickles import MAX_DEPTH, read_pickle
from affinec.formats.registry import open_checkpoint
from affinec.ir.dtypes import DType
from tests.checkpoint.imitations import save_mp_rank, save_zero

pytestmark = pytest.mark.timeout(60)

TENSORS = {"embedding.word_embeddings.weight": torch.ones(4, 3), "t": torch.ones(3, 5).T, "b": torch.ones(2)}
OPCODES = [value for name, value in vars(pickle).items() if name.isupper() and isinstance(value, bytes)]
LENGTHS = [b"\xff" * 4, b"\xff\xff\xff\x7f", b"\xff" * 7 + b"\x3f", bytes(4)]


def damaged(sound, rng):
    data = bytearray(sound)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randrange(len(data)), rng.randrange(len(data))
        match rng.randrange(6):
            case 0 | 1:
                data[at] ^= 1 << rng.randrange(8)
            case 2:
                data[at : at + 1] = rng.choice(OPCODES)
            case 3:
                data[at : at + 4] = rng.choice(LENGTHS)
            case 4:
                data[at:at] = data[other : other + rng.randrange(40)]
            case 5:
                del data[at + 1 : at + rng.choice([2, 9, len(data)])]
    return bytes(data)


def with_pickle(sound, change):
    """The archive with another pickle and the CRC to match, so that the damage reaches the readers behind the zip."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(sound)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith("data.pkl") else old.read(name))
    return result.getvalue()


def save_bin(zipped):
    def save(folder):
        folder.mkdir()
        torch.save(TENSORS, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)

    return save


CASES = {
    "zip": (save_bin(True), False),
    "pickle": (save_bin(True), True),
    "old form": (save_bin(False), False),
    "zero 2": (lambda folder: save_zero(folder, TENSORS, 2, size=2), True),
    "zero 3": (lambda folder: save_zero(folder, TENSORS, 3, size=2, frozen=["b"]), True),
    "mp_rank": (lambda folder: save_mp_rank(folder / "mp_rank_00", [TENSORS], kv_channels=4), True),
}


@pytest.mark.parametrize(("save", "inside"), CASES.values(), ids=CASES)
def test_damage_gives_an_error_of_ours_or_a_sound_result(tmp_path, save, inside):
    save(folder := tmp_path / "in")
    files = {path: path.read_bytes() for path in sorted(folder.rglob("*.*"))}
    rng, refused, rounds = random.Random(0), 0, int(os.environ.get("AFFINEC_FUZZ_ROUNDS", 200))
    for _ in range(rounds):
        path, sound = rng.choice(list(files.items()))
        path.write_bytes(with_pickle(sound, lambda data: damaged(data, rng)) if inside else damaged(sound, rng))
        try:
            assert open_checkpoint(folder).buffers(0)
        except AffinecError:
            refused += 1
        path.write_bytes(sound)
    assert 0 < refused < rounds


HOSTILE = {
    "a far memo index": (b"Nr\xff\xff\xff\x7f.", None),
    "long bytes": (b"\x8e" + (1 << 40).to_bytes(8, "little"), "cut short"),
    "a long bytearray": (b"\x96" + (1 << 33).to_bytes(8, "little"), "cut short"),
    "a long frame": (b"\x80\x04\x95" + (1 << 40).to_bytes(8, "little") + b"N", "cut short"),
    "deep tuples as a key": (b"})" + b"\x85" * 100_000 + b"Ns.", f"over {MAX_DEPTH} deep"),
    "doubling tuples as a key": (b"})" + b"2\x86" * 60 + b"Ns.", "items"),
    "one long tuple in many calls": (b"ca\nb\nq\0(" + b"N" * 2000 + b"tq\1" + b"h\0h\1R" * 2000 + b".", "arguments"),
    "one long list in many dicts": (
        b"ccollections\nOrderedDict\nq\0("
        + b"".join(b"I%d\nN\x86" % n for n in range(500))
        + b"l\x85q\1"
        + b"h\0h\1R" * 500
        + b"N.",
        None,
    ),
    "an extension code": (b"\x82\x01.", "extension code"),
    "eval": (b"cbuiltins\neval\n(V1\ntR.", "builtins.eval"),
}


@pytest.mark.parametrize(("data", "words"), HOSTILE.values(), ids=HOSTILE)
def test_a_small_pickle_takes_little_memory(data, words):
    tracemalloc.start()
    try:
        if words is None:
            assert read_pickle(data) is None
        else:
            with pytest.raises(ValueError, match=words):
                read_pickle(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_dicts_that_hold_themselves_or_multiply_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("affinec.formats.torch_save.MAX_ENTRIES", 1000)
    circle, doubling = {}, {}
    circle["again"] = circle
    for _ in range(50):
        doubling = {"a": doubling, "b": doubling}
    for value in (circle, doubling):
        torch.save(value, tmp_path / "in.pt")
        with pytest.raises(FormatError, match="its dicts nest over"):
            open_checkpoint(tmp_path / "in.pt")


def test_a_long_key_is_not_repeated_in_the_names_of_many_entries(tmp_path, monkeypatch):
    monkeypatch.setattr("affinec.formats.torch_save.MAX_NAME_CHARACTERS", 50_000)
    torch.save({"x" * 1000: dict.fromkeys(range(100))}, tmp_path / "in.pt")
    with pytest.raises(FormatError, match="over 50000 characters"):
        open_checkpoint(tmp_path / "in.pt")


def test_an_ordered_dict_of_python_2_is_read():
    assert read_pickle(b"ccollections\nOrderedDict\n(((Va\nI1\nlltR.") == {"a": 1}


def test_a_compressed_or_oversized_member_is_not_read(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "in.pt", "w", zipfile.ZIP_DEFLATED) as bomb:
        bomb.writestr("archive/data.pkl", bytes(1 << 20))
    with pytest.raises(FormatError, match="compressed"):
        open_checkpoint(tmp_path / "in.pt")
    torch.save({"text": "x" * (2 << 20)}, tmp_path / "in.pt")
    monkeypatch.setattr(archives, "MAX_PICKLE_BYTES", 1 << 20)
    with pytest.raises(FormatError, match="is over 1 MiB"):
        open_checkpoint(tmp_path / "in.pt")


def test_torch_and_we_read_our_archive_of_over_4_gib(tmp_path):
    """The file has a hole, and torch maps it."""
    size = (1 << 32) + 5
    before, after = tensor_archive(DType.u8, (size,))
    with (tmp_path / "large.pt").open("wb") as file:
        file.write(before)
        file.seek(size - 1, os.SEEK_CUR)
        file.write(b"\7" + after)
    assert torch.load(tmp_path / "large.pt", mmap=True, weights_only=True)[size - 2 :].tolist() == [0, 7]
    archive = archives.Archive(InputFiles().add(tmp_path / "large.pt"))
    assert archive.tensor(archive.value) == (DType.u8, (size,), len(before), (1,))
