"""What `identify` makes of stored tensors, judged by what transformers then computes."""

import random
from unittest import mock

import pytest
import torch

import affinec
from affinec.model.identify import Origin, identify
from affinec.model.tensor_map import MapBuilder, TensorMap
from affinec.model.transformers import installed
from affinec.model.transformers.model import config_of
from tests.checkpoint.models import config_dict, config_in, dcp_folder, hf_folder, ranks_in
from tests.model.tiny_models import tiny

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def shapes_of(tensors):
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def test_the_example_of_the_package_holds():
    model = tiny("qwen3_moe", num_experts=2)
    stored = {f"_orig_mod.{name}": shape for name, shape in shapes_of(model.state_dict()).items()}
    found = identify(config_of(model), stored, Origin.TRAINER)
    shape, names, links = found.to_published.old["_orig_mod.model.layers.0.mlp.experts.gate_up_proj"]
    assert found.by_family and not found.mismatch.size and shape == (2, 12, 16)
    assert names[:2] == tuple(f"model.layers.0.mlp.experts.0.{role}_proj.weight" for role in ("gate", "up"))
    assert [at for _, _, at, _ in links.links[:2]] == [0, 96]


def test_files_under_the_makers_names_load_into_a_model_that_transformers_would_save_otherwise(tmp_path):
    saved, model = tiny("gemma3").eval(), tiny("gemma3", seed=1).eval()
    saved.save_pretrained(tmp_path)
    tensors = {n.replace("vision_tower.", "vision_tower.vision_model."): t for n, t in ranks_in(tmp_path)[0].items()}
    source = hf_folder(tmp_path / "in", config_dict(saved), tensors)
    affinec.load_into(source, model)
    torch.testing.assert_close(model.state_dict(), type(saved).from_pretrained(source).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["qwen3_5", "llava"])
def test_a_whole_model_under_a_prefix_is_not_taken_for_its_language_model(kind, tmp_path):
    saved = tiny(kind)
    source = dcp_folder(tmp_path / "in", config_dict(saved), {"policy": saved.state_dict()})
    affinec.convert(source, tmp_path / "out", to="hf", prefix="policy.")
    assert config_in(tmp_path / "out")["model_type"] == kind
    loaded = type(saved).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_name_that_means_two_things_is_refused_unless_the_files_settle_it(tmp_path):
    """No model of today's transformers is known to do this, so here it saves one square matrix transposed."""
    name, really_saved = "gpt_neox.layers.0.attention.dense.weight", installed.saved
    model = tiny("gpt_neox", vocab_size=41)  # a config of its own, as known models are kept

    def saved(model, state):
        return {key: tensor.T if key == name else tensor for key, tensor in really_saved(model, state).items()}

    config, tensors = config_dict(model), model.gpt_neox.state_dict(prefix="gpt_neox.")
    with mock.patch.object(installed, "saved", saved):
        with pytest.raises(affinec.FormatError, match=f"(?s)`{name}` can be read in two ways.*files.*another order"):
            affinec.convert(dcp_folder(tmp_path / "trained", config, tensors), tmp_path / "out", to="hf")
        assert identify(config, shapes_of(tensors), Origin.FILES).to_published.keeps(name)


def random_map(shapes, rng, stem):
    """Cuts each matrix into stripes of rows, some of them transposed. It leaves some alone."""
    builder = MapBuilder(shapes)
    for name, (rows, columns) in shapes.items():
        cuts = sorted({0, rng.randrange(rows), rows}) if rng.random() < 0.8 else []
        for start, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
            new, height, turned = f"{name}.{stem}{start}", stop - start, rng.random() < 0.5
            builder.new[new] = (columns, height) if turned else (height, columns)
            steps = (1, height) if turned else (columns, 1)
            builder.link(name, new, start * columns, 0, ((height, steps[0], columns), (columns, steps[1], 1)))
    return builder.finish()


def applied(tensor_map: TensorMap, tensors):
    """Element by element."""
    result = {name: tensor for name, tensor in tensors.items() if name not in tensor_map.old}
    result |= {name: torch.full(shape, -1) for name, shape in tensor_map.new.items()}
    for name, (_, names, links) in tensor_map.old.items():
        for slot, new_offset, old_offset, axes in links.links:
            extents, new, old = ([axis[column] for axis in axes] for column in range(3))
            result[names[slot]].as_strided(extents, new, new_offset)[...] = tensors[name].as_strided(
                extents, old, old_offset
            )
    return result


@pytest.mark.parametrize("seed", range(20))
def test_two_maps_in_one_move_each_element_as_both_do(seed):
    rng = random.Random(seed)
    shapes = {name: (rng.randint(1, 6), rng.randint(1, 6)) for name in "abc"}
    tensors = {name: torch.arange(a * b).view(a, b) + 100 * ord(name) for name, (a, b) in shapes.items()}
    first = random_map(shapes, rng, "x")
    second = random_map(first.shapes(shapes), rng, "y")
    both = first.then(second)
    torch.testing.assert_close(applied(both, tensors), applied(second, applied(first, tensors)))
    torch.testing.assert_close(applied(both.inverse(), applied(both, tensors)), tensors)
