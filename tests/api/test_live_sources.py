"""Modules and functions as the sides of a transfer: read again before each run, and seen through their wrappers."""

import copy
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import init_from_local_shards
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import affinec
from affinec.cluster.agreement import connected, share_texts
from tests.launch import launch
from tests.layouts.dtensor.test_dtensor import numbered, sync


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 5), nn.Sequential(nn.Linear(5, 3)), nn.Linear(3, 1))


def train(model):
    model(torch.ones(2, 3)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.zero_grad()


def offload(model):
    """What `model.cpu().cuda()` does: all parameters get new memory."""
    model._apply(torch.clone)


def assert_equal(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)


def test_a_function_may_return_the_module():
    source, target = network(), network(1)
    with affinec.prepare_state_dicts(lambda: source, lambda: target) as transfer:
        source, target = network(2), network(3)
        transfer.run()
    assert_equal(target, source)


def test_nothing_is_bound_again_while_nothing_moves():
    source = network()
    with affinec.prepare_state_dicts(source, network(1).state_dict) as transfer:
        bind = transfer._runner.bind = mock.Mock(wraps=transfer._runner.bind)
        train(source)
        transfer.run()
        assert bind.call_count == 0
        offload(source)
        transfer.run()
        assert bind.call_count == 1


def test_a_wrapped_state_dict_can_be_rebound():
    source, target = network(2), network(1)
    with affinec.prepare_state_dicts(nn.DataParallel(network()).state_dict(), target) as transfer:
        transfer.rebind(source=nn.DataParallel(source).state_dict())
        transfer.run()
    assert_equal(target, source)


def test_rebind_does_not_hide_a_tensor_that_a_module_has_gained():
    with affinec.prepare_state_dicts(source := network(), target := network(1)) as transfer:
        for model in (source, target):
            model.register_buffer("extra", torch.ones(1))
        with pytest.raises(affinec.AffinecError, match="has gained `extra`"):
            transfer.rebind(source=source, target=target)


def copy_bias_in_state_dict(model, copy_of=torch.clone):
    model.register_state_dict_post_hook(lambda _, state, *__: state.update({"2.bias": copy_of(state["2.bias"])}))


AS_MODULE_OR_METHOD = pytest.mark.parametrize("given", [lambda model: model, lambda model: model.state_dict])


@AS_MODULE_OR_METHOD
@pytest.mark.parametrize("copy_of", [torch.clone, torch.empty(1).copy_], ids=["new memory", "same memory"])
def test_a_target_module_whose_state_dict_has_a_copy_is_refused(given, copy_of):
    copy_bias_in_state_dict(target := network(1), copy_of)
    with pytest.raises(affinec.InvalidMapError, match=r"`2.bias` is a copy"):
        affinec.prepare_state_dicts(network(), given(target))
    affinec.prepare_state_dicts(network(), given(target), ignore=["2.bias"]).close()


def test_a_copy_under_another_name_is_refused():
    source, target = network(), network(1)
    for model in (source, target):
        model.register_state_dict_post_hook(lambda _, state, *__: state.update(last=state.pop("2.bias").clone()))
    with pytest.raises(affinec.InvalidMapError, match="`last` is a copy"):
        affinec.prepare_state_dicts(source, target)


def test_a_copy_in_a_wrapped_module_or_in_a_chunk_is_refused():
    model, cache = network(1), torch.empty(1)
    model[2].register_state_dict_post_hook(
        lambda layer, state, prefix, _: state.update({f"{prefix}bias": cache.copy_(layer.bias.detach())})
    )
    with pytest.raises(affinec.InvalidMapError, match=r"`2.bias` is a copy"):
        affinec.prepare_state_dicts(network(), checkpoint_wrapper(model))
    with pytest.raises(affinec.InvalidMapError, match=r"`model1.2.bias` is a copy"):
        affinec.prepare_state_dicts([network(), network()], [network(), model])


@AS_MODULE_OR_METHOD
def test_a_target_module_that_begins_to_give_a_copy_is_refused(given):
    with affinec.prepare_state_dicts(network(), given(target := network(1))) as transfer:
        copy_bias_in_state_dict(target)
        with pytest.raises(affinec.TransferError, match=r"`2.bias` is a copy"):
            transfer.run()


def test_a_state_dict_method_that_takes_no_arguments_is_a_target():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.zeros(1)

        def state_dict(self):
            return {"scale": self.scale}

    sync({"scale": torch.ones(1)}, (target := Scale()).state_dict)
    assert target.scale == 1


def test_a_target_module_may_keep_a_tensor_in_a_plain_attribute():
    source, target = network(), network(1)
    for model, scale in ((source, 2.0), (target, 0.0)):
        model.scale, model.lazy = torch.tensor([scale]), nn.LazyLinear(2)
        model.register_state_dict_post_hook(lambda module, state, *_: state.update(scale=module.scale))
    with affinec.prepare_state_dicts(source, target, ignore=["lazy.*"]) as transfer:
        transfer.run()
    assert target.scale == 2


def test_a_target_module_whose_state_dict_has_a_view_is_filled():
    source, target = network(), network(1)
    for model in (source, target):
        model.register_state_dict_post_hook(lambda _, state, *__: state.update({"0.weight": state["0.weight"].t()}))
    sync(source, target)
    assert_equal(target, source)


def write_dtensors_under_a_graph(path):
    mesh = DeviceMesh("cpu", [0, 1])
    source, weight = {"w": numbered([4, 4])}, nn.Parameter(distribute_tensor(torch.ones(4, 4), mesh, [Shard(0)]))
    for write in (lambda: sync(source, {"w": weight}), lambda: affinec.load_into(path, {"w": weight})):
        loss = (weight * weight).to_local().sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_stale_backward_pass_through_a_dtensor_fails(tmp_path):
    save_file({"w": numbered([4, 4])}, tmp_path / "model.safetensors")
    launch(write_dtensors_under_a_graph, 2, tmp_path / "model.safetensors")


def swap_dtensors():
    mesh = DeviceMesh("cpu", [0, 1])
    source, target = {"w": DTensor.from_local(torch.ones(2), mesh, [Replicate()])}, {"w": torch.zeros(2)}
    with affinec.prepare_state_dicts(source, target) as transfer:
        torch.utils.swap_tensors(source["w"], DTensor.from_local(torch.full([2], 3.0), mesh, [Replicate()]))
        transfer.run()
        assert target["w"].tolist() == [3, 3]
        for local in (source["w"].to_local().detach(), torch.ones(2)):
            torch.utils.swap_tensors(source["w"], DTensor.from_local(local, mesh, [Partial()]))
            for attempt in (transfer.run, lambda: transfer.rebind(source={"w": source["w"].detach()})):
                with pytest.raises(affinec.AffinecError, match="`w` is no longer sharded as it was"):
                    attempt()
        torch.utils.swap_tensors(source["w"], DTensor.from_local(torch.full([2], 5.0), mesh, [Replicate()]))
        transfer.run()
        assert target["w"].tolist() == [5, 5]


def test_a_dtensor_that_is_swapped_is_followed_only_if_it_is_placed_alike():
    launch(swap_dtensors, 2)


def test_a_state_dict_with_an_adapter_goes_only_to_one_with_that_adapter():
    names = ["base_model.model.q.base_layer.weight", "base_model.model.q.lora_A.default.weight"]
    source, target = {name: numbered([2]) for name in names}, {name: torch.zeros(2) for name in names}
    sync(source, target)
    torch.testing.assert_close(target, source)
    with pytest.raises(affinec.InvalidMapError, match=r"LoRA adapter(?s:.*)pass the model itself"):
        sync(source, {"q.weight": torch.zeros(2)})


def test_leaving_out_the_adapter_does_not_make_a_state_dict_pass_for_merged():
    base = {"base_model.model.q.base_layer.weight": numbered([2])}
    both = base | {"base_model.model.q.lora_A.default.weight": numbered([2])}
    for source in (both, base, lambda: both):
        with pytest.raises(affinec.InvalidMapError, match="does not say how that applies"):
            sync(source, {"q.weight": torch.zeros(2)}, ignore=["*lora_*"])
    target = {name: torch.zeros(2) for name in both}
    sync({"q.weight": numbered([2])}, target, ignore=["*lora_*"])
    assert torch.equal(target["base_model.model.q.base_layer.weight"], numbered([2]))


@pytest.mark.parametrize("keys", [["module.a", "module.b"], ["_orig_mod.a"], ["q.weight", "q.base_layer.weight"]])
def test_state_dicts_that_fit_as_they_are_keep_their_keys(keys):
    source = {key: numbered([2]) + number for number, key in enumerate(keys)}
    for target, preset in (({}, "hf"), ({key: torch.zeros(2) for key in keys}, None)):
        with affinec.prepare_state_dicts(source, target, target_preset=preset) as transfer:
            transfer.rebind(source=dict(source))
            assert transfer.run(verify=True).checksums.keys() == source.keys()
        torch.testing.assert_close(target, source)


@pytest.mark.parametrize(
    ("source", "target", "preset"),
    [
        (["w"], ["w", "mlp.weight_scale"], None),
        (["w"], ["w", "mlp.routed_experts.w13_weight"], "hf"),
        (["w", "w.weight_scale_inv"], ["w"], None),
    ],
)
def test_no_error_advises_to_ignore_a_weight_that_is_needed(source, target, preset):
    with pytest.raises(affinec.InvalidMapError) as caught:
        sync(*({name: torch.ones(2) for name in names} for names in (source, target)), target_preset=preset)
    assert "ignore" not in str(caught.value)


@pytest.mark.parametrize("kind", ["mixtral", "gemma3", "gpt_neox", "deepseek_v3"])
def test_a_model_of_transformers_fills_its_files_tensors_and_back(kind, tmp_path):
    from tests.model.tiny_models import tiny  # not at the top, or each process below would load transformers

    model, other = tiny(kind), tiny(kind, seed=1)
    model.save_pretrained(tmp_path)
    files = load_file(tmp_path / "model.safetensors")
    filled = {name: torch.zeros_like(x) for name, x in files.items()}
    sync(model, filled)
    torch.testing.assert_close(filled, files, rtol=0, atol=0)
    sync(files, other)
    assert_equal(other, model)


@pytest.mark.parametrize("kind", ["mixtral", "gemma3"])
def test_a_preset_gets_the_published_names_unless_its_buffers_have_those_in_memory(kind, tmp_path):
    from tests.model.tiny_models import tiny

    model, other, published = tiny(kind), tiny(kind, seed=1), {}
    model.save_pretrained(tmp_path)
    sync(model, published, target_preset="hf")
    torch.testing.assert_close(published, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)
    sync(model, other, target_preset="hf")
    assert_equal(other, model)


@pytest.mark.parametrize("preset", ["hf", "fsdp"])
@pytest.mark.parametrize("kind", ["mixtral", "gemma3", "deepseek_v3"])
def test_an_empty_dict_gets_the_same_from_a_module_and_from_its_state_dict_and_config(kind, preset):
    from tests.model.tiny_models import tiny

    model, from_module, from_dict = tiny(kind), {}, {}
    sync(model, from_module, target_preset=preset)
    sync(model.state_dict(), from_dict, target_preset=preset, config=model.config)
    torch.testing.assert_close(from_dict, from_module, rtol=0, atol=0)


def follow(model, reference):
    """Trains both alike. The target must equal the reference after each step, forward pass and offload."""
    target = network(1)
    with affinec.prepare_state_dicts(model, target, timeout=60) as transfer:
        for _ in range(3):
            train(model)
            train(reference)
            with torch.no_grad():
                model(torch.ones(1, 3))  # FSDP2's root stays unsharded after it
            transfer.run(verify=True)
            assert_equal(target, reference)
            if not isinstance(model, FullyShardedDataParallel | nn.parallel.DistributedDataParallel):
                offload(model)


def check_wrappers(mesh):
    model = network()
    model[0] = checkpoint_wrapper(model[0])
    model[1] = torch.compile(model[1], backend="eager")
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
    follow(model, network())
    follow(nn.parallel.DistributedDataParallel(network()), network())

    model = network()
    model[1] = FullyShardedDataParallel(model[1], device_id=torch.device("cpu"))
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    follow(model, network())
    with pytest.raises(affinec.InvalidMapError, match="FSDP1 module cannot be a target"):
        sync(network(), model)
    with pytest.raises(affinec.InvalidMapError, match="the source is FSDP1's state dict"):
        sync(model.state_dict(), network())
    for given in (dict(model.state_dict()), model.state_dict):
        sync(given, target := network(1))
        assert_equal(target, model)


def check_state_dicts_with_parts_that_look_like_wrappers(rank):
    """Only all processes together can tell that `module` is a part of the model."""
    whole = {"module.w": numbered([2]), "head.w": numbered([3])}
    target = {name: torch.zeros_like(tensor) for name, tensor in whole.items()}
    sync(dict([list(whole.items())[rank]]), target)
    torch.testing.assert_close(target, whole)
    model, other = network(), network(1)
    sync(nn.parallel.DistributedDataParallel(model).state_dict(), other.state_dict())
    assert_equal(other, model)


def check_sharded_tensors(rank):
    whole = numbered([4, 5])
    columns = torch.zeros(4, 3 - rank)
    sharded = init_from_local_shards([LocalShard.from_tensor_and_offsets(columns, [0, 3 * rank], rank)], 4, 5)
    sync({"w": whole}, {"w": sharded})
    assert torch.equal(columns, whole.chunk(2, 1)[rank])


def check_faults_while_reading(rank, mesh):
    """Each raises on both processes and touches nothing, and the transfer goes on afterwards."""
    whole, target = numbered([4, 4]), {"w": torch.zeros(4, 4)}
    good = {"w": distribute_tensor(whole, mesh, [Shard(0)])}
    other_mesh = {"w": distribute_tensor(whole.reshape(2, 8), mesh, [Shard(1)])}
    state = [good]
    with affinec.prepare_state_dicts(lambda: state[0], target, timeout=1.5, transport="gloo") as transfer:
        for broken, message in (
            ([], "IndexError"),
            ([{}], "is missing"),
            ([other_mesh], "no longer sharded"),
        ):
            state[:] = broken if rank else [good]
            with pytest.raises(affinec.TransferError, match=f"process 1: .*{message}") as caught:
                transfer.run()
            assert not caught.value.targets_touched and not target["w"].any()
        time.sleep(1.6)  # binding again must not count the pause as the peer's silence
        state[:] = [copy.deepcopy(good)]
        transfer.run()
    assert torch.equal(target["w"], whole)


def check_a_sum_and_its_addends_do_not_stand_for_each_other(mesh):
    addends = DTensor.from_local(torch.ones(4), mesh, [Partial()])
    replicas, total = addends.redistribute(mesh, [Replicate()]), addends.full_tensor()
    for first, second in ((addends, total), (total, addends), (addends, replicas)):
        state, target = {"w": first}, {"w": torch.zeros(4)}
        with affinec.prepare_state_dicts(state, target) as transfer:
            state["w"] = second
            with pytest.raises(affinec.TransferError, match="no longer sharded"):
                transfer.run()
            assert not target["w"].any()


def check_what_may_stand_for_a_dtensor(mesh):
    whole, target = numbered([4, 4]), {"w": torch.zeros(4, 4)}
    state = {"w": distribute_tensor(whole, mesh, [Replicate()])}
    with affinec.prepare_state_dicts(state, target) as transfer:
        state["w"] = whole + 1
        transfer.run()
        assert torch.equal(target["w"], whole + 1)
    rows = distribute_tensor(whole, mesh, [Shard(0)])
    with affinec.prepare_state_dicts({"w": rows}, target) as transfer:
        transfer.rebind({"w": rows.to_local() + 2})
        transfer.run()
        assert torch.equal(target["w"], whole + 2)
        with pytest.raises(affinec.AffinecError, match="no longer sharded"):
            transfer.rebind({"w": distribute_tensor(whole.reshape(2, 8), mesh, [Shard(1)])})
        transfer.rebind({"w": rows + 3})
        transfer.run()
        assert torch.equal(target["w"], whole + 3)


def check_a_long_text_is_sent_only_where_it_differs(rank):
    long, sent = "x" * 3_000_000, []
    with connected(None, 60, "texts") as control:
        channel = control.channels[1 - rank]
        send = channel.send
        channel.send = lambda data: (sent.append(len(data)), send(data))
        assert share_texts(control, long, rank) == [(long, {0: 0, 1: 1})]
        assert sum(sent) < 1000
        assert share_texts(control, long + str(rank), None) == [(long + "0", {0: None}), (long + "1", {1: None})]
        control.agree()


def all_checks():
    torch.compiler.set_stance("force_eager")  # only the wrapper matters
    warnings.simplefilter("ignore", FutureWarning)
    rank, mesh = dist.get_rank(), DeviceMesh("cpu", [0, 1])
    check_wrappers(mesh)
    check_state_dicts_with_parts_that_look_like_wrappers(rank)
    check_sharded_tensors(rank)
    check_faults_while_reading(rank, mesh)
    check_a_sum_and_its_addends_do_not_stand_for_each_other(mesh)
    check_what_may_stand_for_a_dtensor(mesh)
    check_a_long_text_is_sent_only_where_it_differs(rank)
    return True


def test_live_sources_on_2_processes():
    assert launch(all_checks, 2) == [True] * 2


def test_a_target_from_to_empty_computes_as_its_source():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, initializer_range=0.5, **sizes)
    source, target = (transformers.LlamaForCausalLM(config) for _ in range(2))
    target.register_buffer("own", torch.ones(2), persistent=False)
    tokens = torch.arange(8)[None]

    def empty():
        target.to("meta").to_empty(device="cpu")
        for buffer in target.buffers():
            buffer.fill_(3)

    program = affinec.prepare_state_dicts(source, target).program
    for prepare in (affinec.prepare_state_dicts, lambda *sides: affinec.prepare(program, *sides)):
        for form in (lambda: target, target.state_dict):
            empty()
            with prepare(source, form()) as transfer:
                for change in (lambda: None, empty, transfer.rebind, empty):
                    change()
                    transfer.run()
                    assert torch.equal(target(tokens).logits, source(tokens).logits)
    assert target.own.tolist() == [3, 3]

    with affinec.prepare_state_dicts(source.bfloat16().float(), target.bfloat16().float()) as transfer:
        transfer.run()
    assert torch.equal(target(tokens).logits, source(tokens).logits)

    empty()
    with affinec.prepare_state_dicts(source, target, ignore=["*.inv_freq"]) as transfer:
        transfer.run()
    assert target.model.rotary_emb.inv_freq.tolist() == [3, 3]


@pytest.mark.parametrize("form", [lambda model: model, nn.Module.state_dict])
def test_a_target_with_another_config_is_refused_unless_that_is_given(form):
    from tests.model.tiny_models import tiny

    source, target = tiny("llama"), tiny("llama", seed=1, rms_norm_eps=0.5)
    for given, config in ((form(source), None), (copy.deepcopy(source.state_dict()), source.config)):
        with pytest.raises(affinec.InvalidMapError, match=r"`rms_norm_eps` is .* and 0.5 in the target's"):
            affinec.prepare_state_dicts(given, form(target), config=config)
    affinec.prepare_state_dicts(form(source), form(target), config=target.config).run()
    assert_equal(target, source)
