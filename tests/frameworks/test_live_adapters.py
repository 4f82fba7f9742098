"""The real peft's models as live sources."""

import copy
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard
from transformers import AutoModelForCausalLM

import affinec
from affinec.runtime.stages import merges
from tests.checkpoint.training import train
from tests.frameworks.adapters import (
    CASES,
    adapted,
    assert_same_bits,
    assert_same_logits,
    assert_within_one_place,
    base_of,
    blank,
    learn,
    lora,
    merged_in_f64,
    sent,
    trained,
)
from tests.frameworks.zero import with_deepspeed
from tests.frameworks.zero_sources import check_every_stage_of_zero
from tests.launch import launch
from tests.layouts.presets.slicing import sliced


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that even these weights are merged in several."""
    monkeypatch.setattr(merges, "_HOST_SCRATCH", 1000)


@pytest.mark.parametrize("case", CASES)
def test_the_target_computes_what_the_adapted_model_does(case):
    model = trained(case)
    assert_same_logits(sent(model, blank(case)), model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", CASES)
def test_merged_weights_are_within_one_place_of_a_merge_in_f64(case, dtype):
    model = trained(case, dtype)
    assert_within_one_place(sent(model, blank(case, dtype)).state_dict(), merged_in_f64(model))


def test_a_merged_weight_is_rounded_once_whatever_the_dtypes():
    model = trained("plain", torch.bfloat16)
    in_f32 = sent(model, blank("plain"))
    assert_within_one_place(in_f32.state_dict(), merged_in_f64(model))
    assert_same_bits(sent(model, blank("plain", torch.float16)), in_f32.half())


@pytest.mark.parametrize("case", ["embedding and head", "transposed DoRA", "experts"])
def test_a_saved_model_is_the_one_that_convert_merges(case, tmp_path):
    base_of(CASES[case][0]).bfloat16().save_pretrained(tmp_path / "base")
    (model := trained(case, torch.bfloat16)).save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    for dtype in (None, "f32"):
        (file,) = affinec.save(model, tmp_path / "saved", to="hf", dtype=dtype, memory=1 << 15, force=True).files
        affinec.convert(
            tmp_path / "base", tmp_path / "out", "hf", adapter=tmp_path / "adapter", dtype=dtype, force=True
        )
        assert_same_bits(load_file(file), load_file(tmp_path / "out" / file.name))
        assert (tmp_path / "saved/config.json").read_text() == (tmp_path / "out/config.json").read_text()


def test_saving_takes_the_active_adapter_and_refuses_one_that_is_merged(tmp_path):
    (model := trained("plain")).add_adapter("other", lora(r=2, init_lora_weights=False))
    model.set_adapter("other")
    affinec.save(model, tmp_path / "adapter", to="adapter")
    assert_same_logits(peft.PeftModel.from_pretrained(base_of("llama"), tmp_path / "adapter"), model)
    (injected := base_of("llama")).add_adapter(lora(init_lora_weights=False))
    affinec.save(injected, tmp_path / "adapter", to="adapter", force=True)
    assert_same_logits(peft.PeftModel.from_pretrained(base_of("llama"), tmp_path / "adapter"), injected)
    model.merge_adapter()
    with pytest.raises(affinec.InvalidMapError, match="is merged into the base weights"):
        affinec.save(model, tmp_path / "base", to="hf", base_only=True)


def test_a_run_with_an_adapter_is_saved_unmerged_and_goes_on(tmp_path):
    models = trained("plain"), learn(trained("plain"), seed=9)
    optimizers = [torch.optim.AdamW([each for each in model.parameters() if each.requires_grad]) for model in models]
    train(models[0], optimizers[0], range(2))
    affinec.save(models[0], tmp_path / "run", to="dcp", optimizer=optimizers[0])
    affinec.load_into(tmp_path / "run", models[1], optimizer=optimizers[1])
    for each in zip(models, optimizers, strict=True):
        train(*each, [2])
    assert_same_bits(*models)


def test_a_convolution_takes_an_adapter():
    def convolution():
        return torch.nn.Sequential(torch.nn.Conv2d(3, 5, (2, 3))).to(memory_format=torch.channels_last)

    for use_dora in (False, True):
        model, image = adapted(convolution(), target_modules=["0"], use_dora=use_dora), torch.randn(1, 3, 4, 4)
        torch.testing.assert_close(sent(model, convolution())(image), model(image))


def test_200_syncs_leave_the_frozen_weights_with_their_bits():
    model, target = trained("plain", torch.bfloat16), blank("plain", torch.bfloat16)
    frozen = {name: p.detach().clone() for name, p in model.named_parameters() if not p.requires_grad}
    with affinec.prepare_state_dicts(model, target) as transfer:
        for step in range(200):
            learn(model, step)
            transfer.run()
    assert_same_bits({name: model.get_parameter(name).detach() for name in frozen}, frozen)
    assert_within_one_place(target.state_dict(), merged_in_f64(model))


def test_each_run_follows_the_adapters_and_the_heads_that_are_active():
    model, target = adapted(base_of("llama"), modules_to_save=["lm_head"]), base_of("llama", 1)
    with affinec.prepare_state_dicts(model, target) as transfer:

        def check():
            transfer.run(verify=True)
            assert_same_logits(target, model)

        check()
        with model.disable_adapter():
            check()
            assert_same_bits(target, base_of("llama"))
        model.add_adapter("other", lora(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False))
        check()
        for active in (["other"], ["default", "other"], ["default"]):
            model.base_model.set_adapter(active)
            check()
        model.base_model.model.model.layers[0].self_attn.q_proj.scale_layer(3)
        check()
        model.merge_adapter()
        check()


def test_an_adapter_within_a_module_that_another_has_a_copy_of_arrives():
    model = adapted(base_of("llama"))
    model.add_adapter("other", lora(target_modules=["v_proj"], modules_to_save=["mlp"]))
    for active in ("other", "default"):
        model.set_adapter(active)
        assert_same_logits(sent(learn(model), base_of("llama", 1)), model)


def test_a_new_adapter_in_place_of_an_unloaded_one_arrives():
    model, target = trained("plain"), blank("plain")
    with affinec.prepare_state_dicts(model, target) as transfer:
        restarted = adapted(model.merge_and_unload(), target_modules="all-linear")  # as ReLoRA does
        transfer.run()
    assert_same_logits(target, restarted)


def test_an_adapter_that_transformers_added_arrives():
    model = base_of("llama")
    model.add_adapter(lora(init_lora_weights=False))
    assert_same_logits(sent(model, base_of("llama", 1)), model)
    model.disable_adapters()
    assert_same_bits(sent(model, base_of("llama", 1)), base_of("llama"))


def test_an_adapter_on_one_of_two_tied_weights_unties_them():
    def tied(seed=0):
        return base_of("llama", seed, tie_word_embeddings=True)

    model = adapted(tied(), target_modules=["embed_tokens"])
    assert_same_logits(sent(model, base_of("llama", 1)), model)
    with pytest.raises(affinec.InvalidMapError, match="same memory in the target, but two tensors elsewhere"):
        sent(model, tied(1))
    with model.disable_adapter():
        transfer = affinec.prepare_state_dicts(model, tied(1))
    with transfer, pytest.raises(affinec.TransferError, match="were prepared as one tied tensor, and differ"):
        transfer.run()
    model = adapted(tied(), target_modules=["embed_tokens"], ensure_weight_tying=True)
    assert_same_logits(sent(model, tied(1)), model)


def test_the_merge_comes_before_quantizing():
    model = adapted(base_of("llama", hidden_size=128, intermediate_size=256, head_dim=64).bfloat16())
    plain = sent(model, base_of("llama", hidden_size=128, intermediate_size=256, head_dim=64).bfloat16())
    got, wanted = (sent(source, {}, target_preset="vllm:fp8=1") for source in (model, plain))
    assert any(values.dtype == torch.float8_e4m3fn for values in got.values())
    assert_same_bits(*({name: values.float() for name, values in each.items()} for each in (got, wanted)))


def test_a_merge_that_overflows_f16_is_refused():
    model = trained("plain", torch.float16)
    model.base_model.model.model.layers[0].mlp.up_proj.scale_layer(1e9)
    with pytest.raises(affinec.TransferError, match=r"up_proj\.weight` has the value"):
        sent(model, blank("plain", torch.float16))


@pytest.mark.parametrize("snapshot", [False, True])
def test_a_started_run_sends_the_adapter_as_it_was(snapshot):
    model, target = trained("DoRA"), blank("DoRA")
    before = copy.deepcopy(model)
    with affinec.prepare_state_dicts(model, target) as transfer:
        handle = transfer.start(snapshot=snapshot)
        learn(model)
        handle.wait()
        assert_same_logits(target, before)
        handles = [transfer.start(snapshot=snapshot) for _ in range(3)]
        for handle in handles:
            handle.wait()
    assert_same_logits(target, model)


def test_a_target_that_shares_the_frozen_weights_is_refused():
    model, target = trained("plain"), blank("plain")
    target.model.layers[0].mlp.up_proj.weight = model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight
    with pytest.raises(affinec.TransferError, match="share memory"):
        sent(model, target)


OTHER_METHODS = {
    "ia3.layer.Linear": peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False),
    "loha.layer.Linear": peft.LoHaConfig(r=2, target_modules=["v_proj"], init_weights=False),
    "TrainableTokensLayer": lora(trainable_token_indices=[3, 4]),
}


@pytest.mark.parametrize("name", OTHER_METHODS)
def test_another_method_is_refused_by_name_unless_it_is_merged(name):
    model = learn(peft.get_peft_model(base_of("llama"), OTHER_METHODS[name]))
    with pytest.raises(affinec.InvalidMapError, match=f"{name}`, and is not merged"):
        sent(model, base_of("llama", 1))
    expected = copy.deepcopy(model)
    model.merge_adapter()
    assert_same_logits(sent(model, base_of("llama", 1)), expected)


def test_what_no_merge_can_give_is_refused_by_name():
    def refused(source, words):
        with pytest.raises(affinec.InvalidMapError, match=words):
            sent(source, base_of("llama", 1))

    for kind in (peft.PromptTuningConfig, peft.PrefixTuningConfig):
        model = peft.get_peft_model(base_of("llama"), kind(task_type="CAUSAL_LM", num_virtual_tokens=2))
        refused(model, "prompt or prefix tuning")
    refused(adapted(base_of("llama"), alora_invocation_tokens=[3], task_type="CAUSAL_LM"), "ALoraLinearVariant")
    refused(adapted(base_of("llama"), lora_bias=True), "has a bias for")
    refused((model := trained("DoRA")).state_dict(), "pass the model itself")
    model.add_adapter("other", lora())
    model.base_model.set_adapter(["default", "other"])
    refused(model, "DoRA is active on .* together with another")
    (model := trained("plain")).merge_adapter()
    with model.disable_adapter():
        refused(model, "is disabled, but is still merged")


def alone(case, dtype=torch.bfloat16):
    """What the case gives when no process has a shard."""
    return sent(trained(case, dtype), blank(case, dtype))


def check_fsdp2(mesh, cases, **options):
    for case in cases:
        model = trained(case)
        for part in [part for part in model.modules() if type(part).__name__.endswith(("Layer", "Block"))][:1]:
            fully_shard(part, mesh=mesh, **options)
        fully_shard(model, mesh=mesh, **options)
        assert_same_bits(sent(model, blank(case)), alone(case, torch.float32))


def check_fsdp1():
    options = {"device_id": torch.device("cpu"), "use_orig_params": True}
    model = FullyShardedDataParallel(trained("DoRA"), **options)
    assert_same_bits(sent(model, blank("DoRA")), alone("DoRA", torch.float32))


def check_deltas_into_tensor_parallel_shards():
    model, shards, rank = trained("plain", torch.bfloat16), {}, dist.get_rank()
    with affinec.prepare_state_dicts(None if rank else model, shards, target_preset="vllm:tp=2,at=1", delta=True) as t:
        sizes = [t.run().wire_bytes]
        model.base_model.model.model.layers[1].mlp.up_proj.lora_B["default"].weight.data[2] += 1
        sizes.append(t.run(verify=True).wire_bytes)
    expected = sliced(model.config.to_dict(), sent(model, blank("plain", torch.bfloat16)).state_dict(), "vllm:tp=2")
    assert_same_bits(shards, expected[rank - 1] if rank else {})
    assert rank or sizes[1] < sizes[0] / 10


def check_adapters_under_zero3():
    for case in ("plain", "trained copies", "DoRA", "transposed DoRA", "a bias of its own", "experts"):
        engine = with_deepspeed(trained(case, torch.bfloat16), stage=3, param_persistence_threshold=50)
        assert_same_bits(sent(engine, blank(case, torch.bfloat16)), in_bf16(case))
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        engine.module.merge_adapter()
        with pytest.raises(affinec.InvalidMapError, match="merged into ZeRO-3's gathered copy"):
            sent(engine, blank(case, torch.bfloat16))


def in_bf16(case):
    """DeepSpeed casts the factors too."""
    return sent(trained(case, torch.bfloat16).bfloat16(), blank(case, torch.bfloat16))


def along_the_last_axis(parameter):
    return Shard(parameter.ndim - 1) if parameter.shape[-1] % 3 == 0 else None


def save_checkpoints_of_deepspeed_and_verl(root):
    """Each is saved with the frozen weights, and without."""
    for stage in (2, 3):
        engine = with_deepspeed(trained("trained copies"), stage=stage)
        for name, only_trained in (("whole", False), ("trained", True)):
            engine.save_checkpoint(root / f"zero {stage}, {name}", exclude_frozen_parameters=only_trained)
            if dist.get_rank() == 0:
                engine.peft_config["default"].save_pretrained(root / f"zero {stage}, {name}")
    state = fully_shard(trained("plain"), mesh=init_device_mesh("cpu", (3,))).state_dict()
    for name, part in (("whole", ""), ("trained", "lora_")):
        (actor := root / f"verl, {name}" / "global_step_5" / "actor").mkdir(parents=True, exist_ok=True)
        saved = {key: value for key, value in state.items() if part in key}
        torch.save(saved, actor / f"model_world_size_3_rank_{dist.get_rank()}.pt")
        if dist.get_rank() == 0:
            base_of("llama").config.save_pretrained(actor / "huggingface")
            (actor / "lora_train_meta.json").write_text('{"r": 3, "lora_alpha": 5, "task_type": "CAUSAL_LM"}')


def check_loading_into_shards(root):
    mesh = init_device_mesh("cpu", (3,))
    plain, model = fully_shard(blank("plain"), mesh=mesh), fully_shard(learn(trained("plain"), seed=9), mesh=mesh)
    affinec.load_into(root / "base", plain, adapter=root / "verl, trained")
    affinec.load_into(root / "verl, whole", model)
    for source in (plain, model):
        assert_same_bits(sent(source, blank("plain")), alone("plain", torch.float32))


def check_saving(root):
    """The processes write what `convert` makes of the trainers' own checkpoints."""
    sources = {
        "fsdp": fully_shard(trained("trained copies"), mesh=init_device_mesh("cpu", (3,))),
        **{f"zero {stage}": with_deepspeed(trained("trained copies"), stage=stage) for stage in (2, 3)},
    }
    outputs = {"merged": {"to": "hf", "dtype": "bf16"}, "adapter": {"to": "adapter"}}
    for output, keywords in (outputs | {"base": {"to": "hf", "base_only": True}}).items():
        if dist.get_rank() == 0:
            affinec.convert(root / "zero 3, whole", root / f"converted {output}", config=root / "base", **keywords)
        for name, source in sources.items():
            (file,) = affinec.save(source, root / f"{output} of {name}", **keywords).files
            assert_same_bits(load_file(file), load_file(root / f"converted {output}" / file.name))
    loaded = peft.PeftModel.from_pretrained(base_of("llama"), root / "adapter of zero 3")
    assert_same_logits(loaded, trained("trained copies"))


def sharded_checks(root):
    warnings.simplefilter("ignore")
    check_fsdp2(init_device_mesh("cpu", (3,)), CASES)
    for shape in ((3, 1), (1, 3)):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
        check_fsdp2(mesh, ["DoRA", "experts"], shard_placement_fn=along_the_last_axis)
    check_fsdp1()
    check_deltas_into_tensor_parallel_shards()
    check_adapters_under_zero3()
    check_every_stage_of_zero()
    save_checkpoints_of_deepspeed_and_verl(root)
    dist.barrier()
    check_loading_into_shards(root)
    check_saving(root)
    return True


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Starting the processes takes longer than all their checks."""
    root = tmp_path_factory.mktemp("runs")
    base_of("llama").save_pretrained(root / "base")
    return root, launch(sharded_checks, 3, root)


def test_fsdp_and_zero_on_3_processes_give_the_bits_of_one(runs):
    assert runs[1] == [True] * 3


@pytest.mark.parametrize("saved", ["whole", "trained"])
@pytest.mark.parametrize("trainer", ["zero 2", "zero 3", "verl"])
def test_a_trainers_checkpoint_converts_to_a_merged_model_and_to_an_adapter(runs, tmp_path, trainer, saved):
    case = "plain" if trainer == "verl" else "trained copies"
    run, base = runs[0] / f"{trainer}, {saved}", runs[0] / "base"
    if saved == "whole":
        affinec.convert(run, tmp_path / "merged", to="hf", config=base)
    else:
        affinec.convert(base, tmp_path / "merged", to="hf", adapter=run)
    assert_same_bits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), alone(case, torch.float32))
    affinec.convert(run, tmp_path / "adapter", to="adapter" if saved == "whole" else "hf")
    assert_same_logits(peft.PeftModel.from_pretrained(base_of("llama"), tmp_path / "adapter"), trained(case))
