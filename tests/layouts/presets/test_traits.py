"""What the shipped files say of themselves, for code to ask."""

import pytest

from affinec.layouts.presets.family import family_traits
from affinec.layouts.presets.preset import Preset, names_in
from tests.layouts.presets.zoo import FAMILIES

TRAITS = [name for name, value in vars(Preset).items() if isinstance(value, property) and name != "known_options"]


@pytest.mark.parametrize(
    ("preset", "traits"),
    [
        ("hf:dtype=bf16", "holds_whole_tensors knows_scales"),
        ("fsdp:dp=2", "holds_parameters holds_dtensors"),
        ("fsdp:tp=2", "holds_parameters holds_dtensors cuts_by_role"),
        ("fsdp:stacked=1", "holds_parameters holds_dtensors cuts_by_role follows_memory"),
        ("zero", "holds_parameters depends_on_order"),
        ("zero:stage=2", "holds_parameters depends_on_order follows_memory"),
        ("megatron:tp=2,etp=1", "cuts_by_heads cuts_by_role"),
        ("vllm:tp=0", "cuts_by_heads cuts_by_role fits_vllm_files knows_scales"),
        ("vllm:pp=2,family=llama", "cuts_by_heads cuts_by_role knows_scales"),
    ],
)
def test_a_presets_traits_follow_its_options(preset, traits):
    assert {name for name in TRAITS if getattr(Preset.parse(preset), name)} == set(traits.split())


@pytest.mark.parametrize(
    "kind",
    [kind for kind in names_in("families") if kind in FAMILIES and family_traits(kind).has_usual_names_in_memory],
)
def test_the_usual_names_in_memory_are_those_of_the_files_but_for_experts(saved, kind):
    model, files = saved(kind)
    in_memory = {name for name in model.state_dict() if ".experts." not in name}
    assert in_memory - {"lm_head.weight"} == {n for n in files.weights if ".experts." not in n} - {"lm_head.weight"}


def test_a_second_model_type_has_the_traits_of_its_family_and_an_unknown_one_has_none():
    assert family_traits("kimi_k2") == family_traits("deepseek_v3") == (False, True)
    assert family_traits("gpt2") == family_traits(None) == (False, False)
