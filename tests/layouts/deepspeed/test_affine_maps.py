"""Layouts from and to DeepSpeed's stored form, against a reference that goes element by element."""

import copy
import json
import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch

import affinec
from affinec import InvalidMapError, Layout, LimitError
from affinec.layouts.deepspeed import stored_form as affine_form
from tests.layouts.deepspeed import affine_reference as reference


def read(stored, dtype="f32"):
    return Layout.from_affine_maps({"w": stored}, dtype)


def random_pair(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 8, rng.choice([0, 1, 2, 2, 2, 3])).tolist()
    return rng, reference.random_map(rng, shape), reference.random_map(rng, shape)


def numbered(shape):
    return np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)


def assert_moves(program, source, target):
    whole = numbered(source["logical_shape"])
    sources = {rank: {"w": torch.from_numpy(shard)} for rank, shard in reference.shards(source, whole).items()}
    moved = {rank: buffers["w"] for rank, buffers in affinec.run_local(program, sources).items() if buffers}
    expected = reference.shards(target, whole)
    assert moved.keys() == expected.keys()
    for rank, shard in expected.items():
        np.testing.assert_array_equal(moved[rank].numpy(), shard, strict=True)


def compiled(source, target):
    return affinec.compile(affinec.plan_transfers(read(source), read(target)))


def halves():
    def shard(rank):
        piece = {"shape": [2, 2], "source": [4 * rank, [2, 1]], "dest": [0, [2, 1]], "locations": [rank]}
        return {"shard_shape": [2, 2], "pieces": [piece]}

    return {"logical_shape": [4, 2], "ranks": {0: shard(0), 1: shard(1)}}


def with_piece(**changes):
    stored = halves()
    stored["ranks"][1]["pieces"][0].update(changes)
    return stored


def test_random_maps_move_the_right_values(monkeypatch):
    for seed in range(80):
        monkeypatch.setattr(affine_form, "_BATCH", 3 if seed % 2 else 1000)
        _, source, target = random_pair(seed)
        before = copy.deepcopy(source)
        assert_moves(compiled(source, json.loads(json.dumps(target))), source, target)
        assert source == before


def test_damaged_maps_fail_just_when_the_reference_does():
    outcomes = Counter()
    for seed in range(1000, 1250):
        rng, source, target = random_pair(seed)
        reference.damage(rng, target if seed % 2 else source)
        try:
            reference.check_transfer(source, target)
        except InvalidMapError as error:
            outcomes[error.message] += 1
            with pytest.raises(InvalidMapError):
                compiled(source, target)
        else:
            outcomes["valid"] += 1
            assert_moves(compiled(source, target), source, target)
    assert set(outcomes) == {"valid", "locations", "bounds", "fill", "coverage"}


def test_written_maps_hold_the_same_values_and_exact_locations():
    for seed in range(150):
        _, stored, _ = random_pair(seed)
        written = read(stored).to_affine_maps()["w"]
        reference.check(written)
        whole = numbered(stored["logical_shape"])
        np.testing.assert_equal(reference.shards(written, whole), reference.shards(stored, whole))
        holdings = reference.held(written)
        for piece in reference.pieces_of(written):
            elements = set(reference.addresses(piece, "source"))
            assert piece["locations"] == [rank for rank, has in holdings.items() if has & elements]
        assert json.loads(json.dumps(written))["logical_shape"] == stored["logical_shape"]


def test_plain_slices_come_back_as_they_were():
    assert read(halves()).to_affine_maps() == {"w": halves()}
    assert read(with_piece(scale=1 / 3)).to_affine_maps() == {"w": with_piece(scale=1 / 3)}


def test_equal_ranks_and_equal_maps_are_shared():
    stored = halves()
    stored["ranks"] |= {rank + 2: copy.deepcopy(shard) for rank, shard in stored["ranks"].items()}
    reference.declare_locations(stored)
    first, second = Layout.from_affine_maps({"a": stored, "b": copy.deepcopy(stored)}).buffers
    assert first.spread.variants.tolist() == [0, 1, 0, 1]
    assert first.spread is second.spread and first.parts[0].pieces is second.parts[0].pieces


def test_maps_that_differ_only_in_scale_or_locations_are_not_shared():
    layout = Layout.from_affine_maps({"a": with_piece(scale=2), "b": with_piece(scale=1 / 3)})
    assert [buffer.parts[1].scale for buffer in layout.buffers] == [2, Fraction(1, 3)]
    with pytest.raises(InvalidMapError, match="`b`"):
        Layout.from_affine_maps({"a": halves(), "b": with_piece(locations=[7])})


def test_dtypes():
    maps = {"a": halves(), "b": halves()}
    layout = Layout.from_affine_maps(maps, {"a": torch.bfloat16, "b": "i8"})
    assert layout.shapes(1) == {"a": ((2, 2), "bfloat16"), "b": ((2, 2), "int8")}
    with pytest.raises(InvalidMapError, match=r"`b`.*no entry"):
        Layout.from_affine_maps(maps, {"a": "f32"})
    with pytest.raises(InvalidMapError, match="unknown dtype"):
        read(halves(), "f33")
    with pytest.raises(InvalidMapError, match="only floating"):
        read(with_piece(scale=2), "i32")


def test_maps_with_no_dtype_are_scheduled_by_element_size():
    plan = affinec.plan_transfers(read(halves(), None), read(halves(), None))
    endpoints = affinec.TransferEndpoints({0: 0, 1: 1}, {0: 1, 1: 0})
    assert affinec.schedule_transfers(plan, endpoints, element_size=8)[0].sent_bytes == 32


def test_endpoints_need_not_name_ranks_that_no_map_has():
    stored = halves()
    stored["ranks"][5] = stored["ranks"].pop(1)
    reference.declare_locations(stored)
    endpoints = affinec.TransferEndpoints({0: 1, 5: 0}, {0: 0, 1: 1})
    program = affinec.compile(affinec.plan_transfers(read(stored), read(halves())), endpoints)
    assert_moves(program, stored, halves())


def test_any_scale_survives_a_program_file(tmp_path):
    target = with_piece(scale=math.pi * 2**-60)
    compiled(halves(), target).save(tmp_path / "scaled.aprog")
    assert_moves(affinec.Program.load(tmp_path / "scaled.aprog"), halves(), target)


def test_tuples_numpy_integers_and_idle_strides_are_taken():
    stored = with_piece(
        shape=(np.int64(2), 1, 2), source=(np.int32(4), (2, -(2**63), 1)), dest=[0, [2, 7, 1]], locations={1}
    )
    stored["logical_shape"] = torch.Size([4, 2])
    assert read(stored).to_affine_maps() == {"w": halves()}


def test_empty_tensors_and_maps():
    empty = {"logical_shape": [0, 3], "ranks": {0: {"shard_shape": [0, 3], "pieces": []}}}
    assert_moves(compiled(empty, empty), empty, empty)
    assert read(empty).to_affine_maps() == {"w": empty}
    assert Layout.from_affine_maps({}).to_affine_maps() == {}
    with pytest.raises(InvalidMapError, match="no source rank holds"):
        compiled(halves() | {"ranks": {}}, halves())


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ([], "must be a dict"),
        ({"ranks": {}}, "has no `logical_shape`"),
        (halves() | {"version": 2}, "only format 1"),
        (halves() | {"logical_shape": [4, -2]}, "none negative"),
        (halves() | {"logical_shape": [4, 2.0]}, "list of integers"),
        (halves() | {"ranks": []}, "from rank to shard"),
        (halves() | {"ranks": {-1: {}}}, "a rank must be"),
        (halves() | {"ranks": {"one": {}}}, "a rank must be"),
        (halves() | {"ranks": halves()["ranks"] | {"1": {}}}, "rank 1 is listed twice"),
        (halves() | {"ranks": {0: {"shard_shape": [1], "pieces": None}}}, "pieces of rank 0 must be a list"),
        (halves() | {"ranks": {0: {"shard_shape": [1], "pieces": [{"shape": [1]}]}}}, "piece 0 of rank 0 has no"),
        (with_piece(shape=[2, 2.5]), "shape of piece 0 of rank 1"),
        (with_piece(shape=[2, True]), "list of integers"),
        (with_piece(shape={2: 0, 1: 0}), "list of integers"),
        (with_piece(shape=[-2, -2]), "negative extent"),
        (with_piece(source=[4, [2]]), "2 axes but 1 source strides"),
        (with_piece(source=["4", [2, 1]]), r"\[offset, strides\]"),
        (with_piece(dest=[0, [2, 1], 0]), r"\[offset, strides\]"),
        (with_piece(source=[6, [-2, 1]]), "negative stride"),
        (with_piece(source=[5, [2, 1]]), "outside the tensor of 8 elements"),
        (with_piece(dest=[-1, [2, 1]]), "outside the shard of 4 elements"),
        (with_piece(source=[10**5000, [2, 1]]), "past 64 bits"),
        (with_piece(source=[4, [2**63 - 1, 2**63 - 1]]), "outside the tensor"),  # the sum wraps round to 2
        (with_piece(shape=[2**32, 2**32], source=[0, [0, 0]], dest=[0, [0, 0]]), "larger than the shard"),
        (with_piece(locations=[0, 1]), "name rank 0"),
        (with_piece(locations=[]), "leave out rank 1"),
        (with_piece(locations=[1.0]), "list of integers"),
        (with_piece(scales=2), "did you mean `scale`"),
        *((with_piece(scale=scale), "scale of piece 0") for scale in (0, math.nan, math.inf, "2", None, True, 9**999)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_map_is_refused_with_its_place(stored, message):
    with pytest.raises(InvalidMapError, match=f"(?s)affine map of `w`.*{message}"):
        read(stored)


@pytest.mark.parametrize("maps", [halves(), [halves()], {0: halves()}])
def test_maps_need_names(maps):
    with pytest.raises(InvalidMapError, match="name"):
        Layout.from_affine_maps(maps)


@pytest.mark.parametrize(
    "changes", [{"logical_shape": [2**40, 2**40]}, {"logical_shape": [2**61]}, {"ranks": {2**40: {}}}]
)
def test_limits(changes):
    with pytest.raises(LimitError):
        read(halves() | changes)


def written_from(body, rows=6):
    tensors = f"tensor w : f32[{rows}, 4]\ntensor v : f32[2, 4]\n"
    layouts = f"layout a on mesh(r = 2) {{\n{body}\n}}\nlayout b on mesh(r = 1) {{ w = w }}\n"
    return affinec.parse(tensors + layouts + "reshard a -> b").source.to_affine_maps()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("w = split(w, 1, r)", lambda w, r: w[:, 2 * r : 2 * r + 2]),
        ("renamed = w[r::2].T", lambda w, r: w[r::2].T),
        ("w = flatten(w)[3 * r : 13 + r]", lambda w, r: w.reshape(-1)[3 * r : 13 + r]),
        ("w = concat([w[4:], scale(w[:1], 1 / 2)], 0)", lambda w, r: np.concatenate([w[4:], w[:1] / 2])),
        ("if r == 0 { x = w[:4] } else { y = w[2:] }", lambda w, r: w[2:] if r else w[:4]),
        ("w = w[6 * r :]", lambda w, r: w[6 * r :]),
    ],
)
def test_a_spec_is_written_as_numpy_slices_it(body, expected):
    maps, whole = written_from(body), numbered([6, 4])
    assert list(maps) == ["w"]
    reference.check(maps["w"])
    np.testing.assert_equal(reference.shards(maps["w"], whole), {rank: expected(whole, rank) for rank in (0, 1)})


def test_steps_stay_one_piece():
    (piece,) = written_from("w = w[r::2]", rows=10**9)["w"]["ranks"][1]["pieces"]
    assert piece == {"shape": [10**9 // 2, 4], "source": [4, [8, 1]], "dest": [0, [4, 1]], "locations": [1]}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = concat([w, v], 0)", "both `w` and `v`"),
        ("x = pad(w, 0, 4)", "padding"),
        ("x = cast(w, bf16)", "cast to bf16"),
        ("x = partial(w, r)", "partial sum"),
        ("y = w[:3]\nx = w[3:]", "second buffer"),
    ],
)
def test_what_a_map_cannot_express_is_refused(body, message):
    with pytest.raises(InvalidMapError, match=f"cannot express buffer `x`.*{message}"):
        written_from(body)
