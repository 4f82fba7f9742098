"""`save` writes the files that `convert` writes from a checkpoint of the same model."""

import errno
import os
import tracemalloc
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, distribute_module, init_device_mesh
from transformers import AutoModelForCausalLM

import affinec
from affinec.api.save import writing
from tests.checkpoint.training import new_model, new_scheduler, train, two_groups
from tests.launch import launch
from tests.model.tiny_models import tiny

SMALL = 3 * 4096  # windows of one page, which cut through rows and tensors


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_files(one, other):
    one, other = contents(one), contents(other)
    assert one.keys() == other.keys()
    assert [name for name in one if one[name] != other[name]] == []


def stored(model, folder):
    """As a trainer saves it, beside the configs."""
    model.save_pretrained(folder)
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return folder


def sharded(model, *shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replica", "shard")[-len(shape) :])
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def on_first(function, *arguments, **keywords):
    if dist.get_rank() == 0:
        function(*arguments, **keywords)
    dist.barrier()


def check_outputs(folder, kind, cases, **sizes):
    model = tiny(kind, **sizes)
    on_first(stored, model, folder / kind)
    sharded(model, 3)
    for number, (keywords, memory) in enumerate(cases):
        ours, theirs = folder / f"{kind}-{number}", folder / f"{kind}-{number}-converted"
        saved = affinec.save(model, ours, memory=memory, **keywords)
        assert all(map(Path.is_file, saved.files))
        on_first(affinec.convert, folder / kind, theirs, **keywords)
        assert_same_files(ours, theirs)


def files_written(model, out, **keywords):
    with mock.patch.object(writing, "_write", wraps=writing._write) as write:
        affinec.save(model, out, to="hf", **keywords)
    return {span.file.name for call in write.call_args_list for span in call.args[0]}


def check_that_all_write_and_a_file_has_one_host(folder):
    model = sharded(tiny("llama"), 3, 1)
    assert files_written(model, folder / "one host") == {"model.safetensors"}
    with mock.patch.object(writing, "host_identity", lambda: str(dist.get_rank() // 2)):
        mine, everyone = files_written(model, folder / "two hosts", max_file_size=9000), [None] * 3
    dist.all_gather_object(everyone, mine)
    assert all(everyone) and not (everyone[0] | everyone[1]) & everyone[2]
    on_first(affinec.convert, folder / "llama", folder / "parts", to="hf", max_file_size=9000)
    assert_same_files(folder / "two hosts", folder / "parts")


def check_that_a_failure_on_one_keeps_the_earlier_output(folder):
    model, out = sharded(tiny("llama", seed=1), 3), folder / "llama-0"
    before, full = contents(out), OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    fails = mock.patch("os.pwrite", side_effect=full if dist.get_rank() == 1 else os.pwrite)
    with fails, pytest.raises(affinec.TransferError, match="No space left"):
        affinec.save(model, out, to="hf", force=True, memory=SMALL)
    with pytest.raises(affinec.TransferError, match="different conversions"):
        affinec.save(model, out, to="hf", force=True, dtype="f16" if dist.get_rank() else "f32")
    with pytest.raises(affinec.TransferError, match="exists"):
        affinec.save(model, out, to="hf")
    dist.barrier()
    assert contents(out) == before and not list(folder.glob(".*"))
    affinec.save(model, out, to="hf", force=True)
    assert contents(out)["model.safetensors"] != before["model.safetensors"]


def check_replicas_and_sums(folder):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5)))
    model(torch.randn(4, 3) + dist.get_rank())
    with pytest.raises(affinec.TransferError, match=r"replicas differ in `1\.running_mean`"):
        affinec.save(model, folder / "ddp", to="hf")
    affinec.save(model, folder / "ddp", to="hf", allow_mismatch=True)
    on_first(torch.testing.assert_close, load_file(folder / "ddp/model.safetensors"), dict(model.module.state_dict()))
    addend = DTensor.from_local(torch.full((2, 3), dist.get_rank() + 1.0), init_device_mesh("cpu", (3,)), [Partial()])
    affinec.save(lambda: {"sum": addend}, folder / "sum", to="hf")
    assert load_file(folder / "sum/model.safetensors")["sum"].tolist() == [[6.0] * 3] * 2


def check_the_buffers_of_a_preset(folder):
    shards = {}
    affinec.load_into(folder / "llama", shards, preset="megatron:tp=2", rank=dist.get_rank() % 2)
    source = shards if dist.get_rank() < 2 else None
    affinec.save(source, folder / "megatron", to="hf", from_="megatron:tp=2", config=folder / "llama", memory=SMALL)
    ours, theirs = (load_file(folder / name / "model.safetensors") for name in ("megatron", "one host"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def check_a_run_with_its_optimizer(folder, kind, to):
    """Three processes save it, and one takes the third step."""
    model, alone = sharded(new_model(kind), 3), new_model(kind, blank=True)
    scheduler = new_scheduler(optimizer := two_groups(model))
    train(model, optimizer, range(2), scheduler)
    affinec.save(model, out := folder / to, to, optimizer=optimizer, scheduler=scheduler, memory=1 << 20)
    train(model, optimizer, [2])
    progress = affinec.load_into(out, alone, optimizer=(optimizer := two_groups(alone, lr=5.0)))
    assert progress == (2, scheduler.state_dict())
    train(alone, optimizer, [2])
    wanted = {name: value.full_tensor() for name, value in model.state_dict().items()}
    torch.testing.assert_close(dict(alone.state_dict()), wanted, rtol=0, atol=1e-5)


def check_stages_with_optimizers_of_their_own(folder):
    def stage(rank):
        torch.manual_seed(rank)
        module = nn.ModuleDict({f"layer{rank}": nn.Linear(2, 2)})
        optimizer = torch.optim.Adam(module.parameters(), lr=0.1 + rank // 2)
        module[f"layer{rank}"](torch.randn(2)).sum().backward()
        optimizer.step()
        return module, optimizer

    module, optimizer = stage(dist.get_rank())
    affinec.save(module, folder / "stages", to="dcp", optimizer=optimizer)
    fresh = torch.optim.Adam(module.parameters())
    affinec.load_into(folder / "stages", module, optimizer=fresh, strict=False)
    torch.testing.assert_close(fresh.state_dict(), optimizer.state_dict(), rtol=0, atol=0)
    with pytest.raises(affinec.InvalidMapError, match="the optimizer does not match the model"):
        affinec.save(module, folder / "never", to="dcp", optimizer=stage(0)[1] if dist.get_rank() else optimizer)
    assert not (folder / "never").exists()


def check_that_a_state_within_another_optimizer_is_not_missed(folder):
    optimizer = ZeroRedundancyOptimizer((model := new_model("tied")).parameters(), torch.optim.AdamW)
    with pytest.raises(affinec.InvalidMapError, match="keeps its state in another optimizer"):
        affinec.save(model, folder / "never", to="dcp", optimizer=optimizer)


def check_that_a_process_outside_the_mesh_has_the_same_iteration(folder):
    def step_and_save():
        (plain := nn.Linear(2, 2))(torch.ones(2)).sum().backward()
        (optimizer := torch.optim.Adam(plain.parameters())).step()
        weights, state = get_state_dict(plain, optimizer)
        dcp.save({"model": weights, "optim": state}, checkpoint_id=folder / "no iteration", no_dist=True)

    on_first(step_and_save)
    module = distribute_module(nn.Linear(2, 2), DeviceMesh("cpu", [0, 1]))
    progress = affinec.load_into(folder / "no iteration", module, optimizer=torch.optim.Adam(module.parameters()))
    assert progress.iteration == 1


def all_checks(folder):
    dense = [({"to": "hf"}, SMALL), ({"to": "dcp", "dtype": "bf16"}, SMALL), ({"to": "zero:dp=3"}, SMALL)]
    check_outputs(folder, "llama", [*dense, ({"to": "hf:block_rows=8,block_columns=8", "quantize": "fp8"}, SMALL)])
    check_outputs(folder, "qwen3_moe", [({"to": "vllm:tp=2"}, 4 * SMALL), ({"to": "torch_dist"}, "1GiB")])
    packed = [({"to": "hf", "quantize": scheme}, SMALL) for scheme in ("nvfp4", "int4:group=16")]
    check_outputs(folder / "packed", "llama", packed, hidden_size=64, intermediate_size=96, num_hidden_layers=1)
    check_that_all_write_and_a_file_has_one_host(folder)
    check_that_a_failure_on_one_keeps_the_earlier_output(folder)
    check_replicas_and_sums(folder)
    check_the_buffers_of_a_preset(folder)
    for kind, to in (("tied", "dcp"), ("moe", "verl:dp=2"), ("tied", "deepspeed")):
        check_a_run_with_its_optimizer(folder, kind, to)
    check_stages_with_optimizers_of_their_own(folder)
    check_that_a_process_outside_the_mesh_has_the_same_iteration(folder)
    check_that_a_state_within_another_optimizer_is_not_missed(folder)
    return True


def test_models_on_3_processes(tmp_path):
    assert launch(all_checks, 3, tmp_path) == [True] * 3


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_model_with_no_process_group_loads_again(kind, tmp_path):
    model = tiny(kind)
    model.generation_config.eos_token_id = [3, 4]
    affinec.save(model, tmp_path / "out", to="hf")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.generation_config.eos_token_id == [3, 4]
    model.save_pretrained(tmp_path / "theirs")
    affinec.convert(tmp_path / "theirs", tmp_path / "converted", to="hf")
    for name in ("out", "converted"):
        (tmp_path / name / "affinec.json").unlink()  # only one says that it has left out the tied head
    assert_same_files(tmp_path / "out", tmp_path / "converted")


@pytest.mark.parametrize("change", [0, 1])
def test_a_tie_that_memory_has_lost_is_judged_by_the_values(change, tmp_path):
    model = tiny("llama")
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
    model.lm_head.weight.data[-1, -1] += change
    affinec.save(model, tmp_path / "out", to="hf", memory=SMALL)
    affinec.convert(stored(model, tmp_path / "in"), tmp_path / "converted", to="hf")
    assert_same_files(tmp_path / "out", tmp_path / "converted")
    assert ("lm_head.weight" in load_file(tmp_path / "out/model.safetensors")) == bool(change)


@pytest.mark.parametrize("scheme", ["fp8", "int4:group=32", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_weight_that_would_spoil_its_block_is_refused(scheme, value, tmp_path):
    model = tiny("llama", hidden_size=32, intermediate_size=32, head_dim=8, num_hidden_layers=1)
    model.model.layers[0].mlp.down_proj.weight.data[3, 5] = value
    with pytest.raises(affinec.TransferError, match=r"down_proj\.weight` has a NaN or an infinity"):
        affinec.save(model, tmp_path / "out", to="hf", quantize=scheme)
    assert not list(tmp_path.iterdir())


def test_a_module_with_no_config_keeps_both_names_of_a_tie(tmp_path):
    model = nn.ModuleDict({"inner": nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), "other": nn.Linear(1, 1)})
    model.inner[1].weight = model.inner[0].weight
    affinec.save(model, tmp_path / "out", to="hf", prefix="inner.", ignore="0.bias")
    wanted = {name: value for name, value in model.inner.state_dict().items() if name != "0.bias"}
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), wanted, rtol=0, atol=0)


def test_a_spec_gives_both_layouts(tmp_path):
    (spec := tmp_path / "t.shard").write_text(
        "tensor w: f32[70, 50]\nlayout a on mesh(r = 1) { w = w }\n"
        "layout b on mesh(r = 2) { t = split(transpose(w, [1, 0]), 1, r) }\nreshard a -> b\n"
    )
    affinec.save({"w": (w := torch.randn(70, 50))}, tmp_path / "out", spec=spec, memory=SMALL)
    assert torch.equal(load_file(tmp_path / "out/rank-00001.safetensors")["t"], w.T[:, 35:])
    with pytest.raises(affinec.AffinecError, match="differ in `v`"):
        affinec.save({"w": w, "v": w}, tmp_path / "other", spec=spec)


def test_a_tensor_that_is_larger_than_the_budget_is_never_whole_in_memory(tmp_path):
    state = {"w": torch.randn(4096, 2048)}

    def peak():
        tracemalloc.start()
        affinec.save(state, tmp_path / "out", to="hf", dtype="f16", memory="8MiB", force=True)
        return (tracemalloc.get_traced_memory()[1], tracemalloc.stop())[0]

    assert 2 << 20 < min(peak() for _ in range(3)) < 8 << 20  # any one may also import, or grow a table of Python's
    assert torch.equal(load_file(tmp_path / "out/model.safetensors")["w"], state["w"].half())


def test_nothing_is_written_of_a_model_that_does_not_fit(tmp_path):
    model = tiny("llama")
    model.model.norm.weight.data[0] = 1e6
    with pytest.raises(affinec.TransferError, match=r"`model\.norm\.weight` has the value 1e\+06"):
        affinec.save(model, tmp_path / "out", to="hf", dtype="f16")
    del model.model.layers[1]
    with pytest.raises(affinec.FormatError, match="the weights in the source are not those of"):
        affinec.save(model, tmp_path / "out", to="hf")
    with pytest.raises(affinec.AffinecError, match="meta"):
        affinec.save(tiny("llama").to("meta"), tmp_path / "out", to="hf")
    assert os.listdir(tmp_path) == []
