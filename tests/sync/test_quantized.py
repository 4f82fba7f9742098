"""Mock servers in 4 bits. tests/frameworks/test_quantized.py has every scheme in real workers."""

import pytest

import affinec
from affinec.quant.configs import Settings, has_static_activations, settings_in
from affinec.quant.scheme import Scheme
from tests.api.test_schemes import config_in, with_weights_as
from tests.quantized_support import in_files, weights
from tests.sync.conftest import assert_serving
from tests.sync.test_refusals import refusal

UP, DOWN, KEPT = (f"model.layers.0.{name}_proj.weight" for name in ("mlp.up", "mlp.down", "self_attn.o"))


def trainer(columns=256):
    return {name: weights([64, columns], 2 + 3 * n).float() for n, name in enumerate((UP, DOWN, KEPT))}


def as_served(masters):
    return in_files({name: x.bfloat16() for name, x in masters.items()}, "mxfp4", lambda name: name != KEPT)


@pytest.mark.parametrize("has_files", [True, False])
def test_a_sync_follows_the_server_and_its_deltas_are_of_packed_bytes(serve, has_files):
    """With no files at hand, the config says what is left alone."""
    masters = trainer()
    files = {name: list(x.shape) for name, x in as_served(masters).items() if has_files}
    config = config_in("mxfp4") if has_files else config_in("mxfp4", "re:.*self_attn.*")
    server = serve(2, as_served(masters), storage=config, files=files)
    with affinec.connect_vllm(masters, server.url, delta=True, prefetch=True, timeout=20) as sync:
        full = sync.run().wire_bytes
        assert_serving(server, as_served(masters))
        for name in (UP, DOWN):
            masters[name] *= 1 + 2**-12  # which changes every master, and no code
        masters[UP][3, :32] = 1
        assert sync.run().wire_bytes < full / 10
        assert_serving(server, as_served(masters))


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        ({"quantization_config": {"quant_method": "gptq"}}, {}, "(GPTQ), which needs calibration"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "(AWQ), which needs calibration"),
        ({"quantization_config": {"quantization": {"quant_algo": "NVFP4_AWQ"}}}, {}, "AWQ), which needs calibration"),
        (with_weights_as(actorder="group"), {}, "with activation ordering), which needs calibration"),
        (with_weights_as(actorder="weight"), {}, "(INT4 with activation ordering), which needs calibration"),
        (config_in("int4"), {}, "groups of 128, which do not divide the 96 inputs of `model.layers.0."),
        (config_in("mxfp4"), {"quantize": "int4:rule=qat"}, "which is mxfp4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_computed_is_refused_by_name(serve, config, options, words):
    assert words in refusal(trainer(96), serve(storage=config), **options)


def compressed(files, weights, inputs=None, **more):
    """With the keys that llm-compressor writes."""
    usual = {"actorder": None, "block_structure": None, "dynamic": False, "group_size": None, "symmetric": True}
    usual |= {"observer": "minmax", "observer_kwargs": {}}
    group = {"weights": usual | weights, "input_activations": inputs and usual | weights | inputs}
    groups = {"group_0": group | {"output_activations": None, "targets": ["Linear"]}}
    rest = {"ignore": ["lm_head"], "kv_cache_scheme": None, "quantization_status": "compressed"}
    return {"quant_method": "compressed-tensors", "format": files, "config_groups": groups} | rest | more


INT4 = {"num_bits": 4, "type": "int", "strategy": "group"}
FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
MODELOPT = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}


@pytest.mark.parametrize(
    ("settings", "scheme", "is_static"),
    [
        (compressed("pack-quantized", INT4 | {"group_size": 32}), "int4:group=32", False),
        (compressed("pack-quantized", INT4 | {"group_size": 128}, sparsity_config={}), "int4", False),
        (compressed("float-quantized", FP8, {"dynamic": True, "strategy": "token"}), "fp8_channel", False),
        (compressed("float-quantized", FP8, {"strategy": "tensor"}), "fp8_channel", True),
        (compressed("nvfp4-pack-quantized", FP4, {"dynamic": "local"}, transform_config={}), "nvfp4", True),
        ({"producer": {"name": "modelopt"}, "quantization": MODELOPT}, "nvfp4:format=modelopt", True),
        (MODELOPT | {"quant_method": "modelopt_fp4", "quant_algo": "W4A16_NVFP4"}, "nvfp4:format=modelopt", False),
    ],
)
def test_the_configs_of_published_models(settings, scheme, is_static):
    for config in ({"quantization_config": settings}, {"text_config": {"quantization_config": settings}}):
        assert settings_in(config) == Settings(Scheme.parse(scheme), ("lm_head",))
        assert has_static_activations(config) == is_static
