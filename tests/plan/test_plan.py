import pytest

import affinec
from affinec import InvalidMapError, LimitError


def plan(tensors, source, target, ranks=(1, 1), limits=None):
    spec = affinec.parse(
        f"{tensors}\nlayout a on mesh(r = {ranks[0]}) {{\n{source}\n}}\n"
        f"layout b on mesh(r = {ranks[1]}) {{\n{target}\n}}\nreshard a -> b\n"
    )
    return affinec.plan_transfers(source=spec.source, target=spec.target, limits=limits)


def test_a_gap_in_the_source_is_named_with_both_lines():
    with pytest.raises(InvalidMapError) as caught:
        plan("tensor w : f32[8, 6]", "w = w[:5]", "v = split(w, 1, r)", (1, 2))
    assert "no source rank holds `w[5:8, 0:3]`, which buffer `v` on target rank 0 needs" in str(caught.value)
    assert [label.span.line for label in caught.value.labels] == [6, 3]


def test_data_left_behind_needs_a_drop():
    with pytest.raises(InvalidMapError, match=r"leaves behind `w\[5:8, 0:6\]`.* source rank 0"):
        plan("tensor w : f32[8, 6]", "w = w", "w = w[:5]")
    with pytest.raises(InvalidMapError, match="leaves behind `step`"):
        plan('tensor w : f32[2]\ntensor step : i64[]\ndrop "w"', "w = w\nstep = step", "w = w")
    assert plan('tensor w : f32[8, 6]\ndrop "w*"', "w = w", "w = w[:5]").copies == 1


def test_a_strided_gap_is_not_called_a_slice():
    with pytest.raises(InvalidMapError, match=r"4 elements of `w` from \[1\] to \[7\]"):
        plan("tensor w : f32[8]", "w = w[::2]", "w = w")


@pytest.mark.parametrize("rows", [10**3, 10**9, 10**15])
def test_steps_of_different_periods_meet_in_closed_form(rows):
    limits = affinec.PlanBudget(max_pair_checks=5000, max_pieces=500)
    assert plan(f"tensor w : bf16[{rows}, 64]", "w = w[r::7]", "w = w[r::5]", (7, 5), limits).copies == 35


@pytest.mark.parametrize(
    ("source", "target", "ranks", "most"),
    [
        ("w = w[r::7]", "w = chunk(w, 0, r)", (7, 3), 21),
        ("w = split(w, 0, r)", "w = split(w, 1, r).T", (4, 2), 8),
        ("w = chunk(flatten(w), 0, r)", "w = split(w, 1, r)", (7, 2), 38),
        ("w = chunk(flatten(split(w, 1, 2, r % 2)), 0, 7, r // 2)", "w = w", (14, 1), 38),
        ("w = split(flatten(w.T), 0, r)", "w = w[r::3]", (2, 3), 6),
        ("w = reshape(w, [1000, 8, -1])[:, r]", "w = split(w, 0, r)", (8, 4), 32),
    ],
)
def test_copies_follow_the_spec_and_not_the_tensor(source, target, ranks, most):
    limits = affinec.PlanBudget(max_pair_checks=5000, max_pieces=500)
    assert plan("tensor w : bf16[1000000, 4096]", source, target, ranks, limits).copies <= most


def test_explicit_pieces_fold():
    rows = "w = assemble([64, 6], [place(w[4 * i + r : 4 * i + r + 1], [i, 0]) for i in range(64)])"
    assert plan("tensor w : f32[256, 6]", rows, "w = split(w, 1, r)", (4, 2)).copies == 8


def test_a_geometry_is_planned_once_whether_looped_or_listed():
    looped = 'for i in range(50) { tensor "w{i}" : f32[8, 4] }', 'for t in tensors("*") { "{t}" = split(t, %d, r) }'
    result = plan(looped[0], looped[1] % 0, looped[1] % 1, (2, 2))
    assert [len(batch.tensors) for batch in result.batches] == [50]

    def lines(pattern):
        return "\n".join(pattern.replace("#", str(i)) for i in range(50))

    result = plan(lines("tensor w# : f32[8, 4]"), lines("w# = split(w#, 0, r)"), lines("w# = split(w#, 1, r)"), (2, 2))
    assert [len(batch.tensors) for batch in result.batches] == [50]


def test_running_out_of_comparisons_is_not_an_invalid_map():
    with pytest.raises(LimitError, match="max_pair_checks = 200") as caught:
        plan("tensor w : f32[64, 64]", "w = w[r]", "w = w[:, r]", (64, 64), affinec.PlanBudget(max_pair_checks=200))
    assert not isinstance(caught.value, InvalidMapError)


def test_a_sum_needs_all_its_addends():
    with pytest.raises(InvalidMapError, match=r"addends of `w` are missing.*`r`"):
        plan("tensor w : f32[4]", "w = partial(split(w, 0, r), r)", "w = w", (2, 1))
    with pytest.raises(InvalidMapError, match="addends of `w` are missing"):
        plan("tensor w : f32[4]", "w = partial(scale(w, r + 1), r)", "w = w", (2, 1))
