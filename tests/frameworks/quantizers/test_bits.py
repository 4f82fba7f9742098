"""Every scheme has the bits of its library."""

import pytest
import torch
from safetensors.torch import load_file

import affinec
from tests.frameworks.quantizers.libraries import by_its_library, restored_by_its_library
from tests.layouts.presets import zoo
from tests.quantized_support import SCHEMES, SchemeCase, components, edge_values, in_files, restored, same_bits

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(scope="module")
def real():
    return zoo.download("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.parametrize("seed", range(100))
def test_from_random_layouts(real, seed):
    """Each has every scheme, on a patch of real weights and on the values at the edges."""
    dtype, layer = DTYPES[seed % 4 % 3], seed % 30

    def values(rng, scheme):
        weight = real.weights[f"model.layers.{layer}.mlp.{rng.choice(['up', 'down'])}_proj.weight"]
        x, edges = weight[rng.randrange(500) :][:9, :64].to(dtype), edge_values(dtype)
        # The largest values would leave a global scale nothing of the others.
        edges = edges[edges.abs().amax(1) < 8] if "nvfp4" in scheme and seed % 5 else edges
        x = torch.cat([x, edges[rng.sample(range(len(edges)), 16)]])
        return x.mT.contiguous() if "gpt_oss" in scheme else x

    case = SchemeCase(seed, schemes=SCHEMES, oracle=by_its_library, values=values)
    sources = {rank: case.buffers("source", rank) for rank in range(case.spec.source.size)}
    targets = affinec.run_local(affinec.compile(case.spec), sources)
    assert not [fault for rank, got in targets.items() for fault in case.faults(rank, got)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_slow_twin_of_the_other_tests(scheme, dtype):
    edges = edge_values(dtype)
    for x in [edges, *(edges[edges.abs().amax(1) < limit] for limit in (8, 1e-3, torch.finfo(dtype).tiny * 64))]:
        x = x.mT[None] if "gpt_oss" in scheme else x
        wanted = by_its_library(x, scheme)
        assert list(map(same_bits, components(x, scheme), wanted)) == [True] * len(wanted)
        if dtype == torch.bfloat16:
            assert torch.equal(restored(wanted, scheme).bfloat16(), restored_by_its_library(wanted, scheme))


@pytest.mark.parametrize("scheme", ["fp8_channel", "mxfp8", "int4:group=64", "mxfp4", "nvfp4", "nvfp4:format=modelopt"])
def test_a_real_checkpoint(real, scheme, tmp_path):
    stored = load_file(affinec.convert(real.folder, tmp_path / "out", "hf", quantize=scheme).files[0])
    layers = {name: x for name, x in real.weights.items() if name.startswith(("model.layers.0.", "model.layers.29."))}
    wanted = in_files(layers, scheme, oracle=by_its_library)
    assert len(wanted) >= len(layers) + 14
    assert [name for name in wanted if not same_bits(stored[name], wanted[name])] == []
