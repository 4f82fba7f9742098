"""Casts that affinec chose stop at a finite value that the target's dtype cannot hold."""

import itertools
import math

import pytest
import torch

import affinec

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e5m2]
NARROWING = [(a, b) for a, b in itertools.permutations(FLOATS, 2) if torch.finfo(a).max > torch.finfo(b).max]


def values_near(limit, dtype):
    """The values of `dtype` at all distances above the limit."""
    middle = torch.tensor([limit], dtype=torch.float64).to(dtype).view(getattr(torch, f"int{8 * dtype.itemsize}"))
    steps = {step + near for step in (1 << n for n in range(8 * dtype.itemsize - 8)) for near in (-1, 0)}
    values = (middle + torch.tensor(sorted(steps), dtype=middle.dtype)).view(dtype)
    return values[values.double().isfinite()]


@pytest.mark.parametrize(("wide", "narrow"), NARROWING, ids=str)
def test_a_run_stops_just_where_the_cast_would_give_an_infinity(wide, narrow):
    source = {"a": torch.ones(3).to(wide), "w": torch.zeros(50, 3, dtype=wide).t()}
    target = {name: torch.zeros(tensor.shape, dtype=narrow) for name, tensor in source.items()}
    top, outcomes = torch.finfo(narrow).max, set()
    half_a_step = 2 ** math.floor(math.log2(top)) * torch.finfo(narrow).eps / 2
    with affinec.prepare_state_dicts(source, target, allow_unscaled=True) as transfer:
        for number, value in enumerate([torch.tensor(top / 2, dtype=wide), *values_near(top, wide)]):
            source["w"][2, 41] = value if number % 2 else -value
            if overflows := value.double().item() >= top + half_a_step:
                target["a"].zero_()
                with pytest.raises(affinec.TransferError, match=r"`w` has the value .* no target was touched"):
                    transfer.run()
                assert not target["a"].float().any()
            else:
                transfer.run()
                assert target["w"].double().isfinite().all()
            outcomes.add(overflows)
    assert outcomes == {False, True}


def test_infinities_and_nans_pass_and_hide_no_other_value():
    source, target = {"w": torch.zeros(3 << 20)}, {"w": torch.zeros(3 << 20, dtype=torch.float16)}
    source["w"][:2] = torch.tensor([-torch.inf, torch.nan])
    with affinec.prepare_state_dicts(source, target) as transfer:
        transfer.run()
        assert target["w"][0] == -torch.inf and target["w"][1].isnan()
        source["w"][-1] = 7e4
        with pytest.raises(affinec.TransferError, match="`w` has the value 70000, and the target's f16 ends at 65504"):
            transfer.run()


def test_neighbours_and_tensors_that_are_not_narrowed_may_hold_anything():
    source = {"wide": torch.full([5], 1e30), "narrow": torch.tensor([1.0, 1e30])[:1]}
    target = {"wide": torch.zeros(5), "narrow": torch.zeros(1, dtype=torch.float16)}
    with affinec.prepare_state_dicts(source, target) as transfer:
        transfer.run()
    assert target["wide"][0] == source["wide"][0] and target["narrow"] == 1


def test_a_cast_that_a_spec_asks_for_is_as_torch_makes_it():
    text = "tensor w : f32[1]\nlayout a on mesh(r = 1) { w = w }\nlayout b on mesh(r = 1) { w = cast(w, f16) }\n"
    target = {"w": torch.zeros(1, dtype=torch.float16)}
    affinec.execute_transfers(
        affinec.compile(affinec.parse(text + "reshard a -> b")), {"w": torch.tensor([1e5])}, target
    )
    assert target["w"].isinf()
