"""What repeats in a distributed checkpoint is read once. Reading each time, as torch does, must give the same."""

import io
import pickle
import random

import pytest
import torch

from affinec.errors import FormatError
from affinec.formats import archives
from affinec.formats.archives import Archive, TensorArchives
from affinec.formats.inputs import InputFiles
from affinec.formats.pickles import StandIn, read_pickle


def saved(tensor):
    torch.save(tensor, stream := io.BytesIO())
    return stream.getvalue()


def test_like_archives_are_parsed_once_and_each_keeps_its_own_place_strides_and_crc(tmp_path, monkeypatch):
    torch.manual_seed(0)
    pick, views = random.Random(0).choice, [lambda t: t] * 8 + [lambda t: t.T, lambda t: t.view(torch.int32)]
    chunks = [saved(pick(views)(torch.randn(6, 6))) for _ in range(40)]
    data, length = bytearray(b"".join(chunks)), len(chunks[0])
    (path := tmp_path / "chunks").write_bytes(data)
    starts = [sum(map(len, chunks[:number])) for number in range(len(chunks))]
    slow = [Archive(InputFiles().add(path), start, len(chunk)) for start, chunk in zip(starts, chunks, strict=True)]
    wanted = [archive.tensor(archive.value) for archive in slow]
    data[wanted[-1].address] ^= 1
    path.write_bytes(data)

    parsed, file, fast = [], InputFiles().add(path), TensorArchives()
    monkeypatch.setattr(archives, "read_pickle", lambda data: parsed.append(data) or read_pickle(data))
    assert [fast.tensor(file, start, len(chunk), None) for start, chunk in zip(starts, chunks, strict=True)] == wanted
    assert 2 < len(parsed) < 25 and {len(chunk) for chunk in chunks} == {length}
    file.read(0, starts[-1])
    with pytest.raises(FormatError, match="does not match its CRC"):
        file.read(starts[-1], length)


class Chunk:
    def __init__(self, **fields):
        vars(self).update(fields)


def random_value(rng, earlier, depth=3):
    kind = rng.randrange(6 if depth else 3)
    if kind < 3:
        return [rng.randrange(2), rng.choice("ab"), rng.choice(earlier[-4:])][kind]
    items = [random_value(rng, earlier, depth - 1) for _ in range(rng.randrange(3))]
    earlier.append(items if kind == 3 else Chunk(**dict(zip("xy", items, strict=False))))
    return earlier[-1]


def plain(value):
    if isinstance(value, StandIn | Chunk):
        fields = vars(value) if isinstance(value, Chunk) else value.state or {}
        return {name: plain(item) for name, item in fields.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_objects_that_repeat_in_a_pickle(protocol):
    rng, earlier = random.Random(protocol), [None]
    values = [random_value(rng, earlier) for _ in range(600)]
    read = read_pickle(pickle.dumps(values, protocol))
    assert plain(read) == plain(values)
    assert (len(set(map(id, read))) < len(set(map(id, values)))) == (protocol > 2)
