"""`prepare_state_dicts`: ties, stacked experts, presets, casts, separate jobs and faults."""

import time
from importlib import import_module
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import affinec
from affinec.layouts.presets.specs import config_tensors
from tests.launch import launch
from tests.layouts.dtensor.test_dtensor import locals_of, numbered, sync
from tests.layouts.presets.slicing import assert_same, fsdp, sliced
from tests.ports import free_port

TIED = {
    "model_type": "qwen3_moe",
    "vocab_size": 10,
    "hidden_size": 6,
    "intermediate_size": 4,
    "moe_intermediate_size": 4,
    "num_experts": 3,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 2,
    "tie_word_embeddings": True,
}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def file_weights(seed=0):
    torch.manual_seed(seed)
    return {name: torch.randn(shape) for name, (_, shape) in config_tensors(TIED).items()}


def in_memory(weights, dtype=torch.float32):
    """As transformers 5 holds them: the experts stacked, and the head tied."""
    state = {name: x.to(dtype, copy=True) for name, x in fsdp(TIED, weights, stacked=1)[0].items()}
    return state | {HEAD: state[EMBEDDING]}


def fully_sharded(state, mesh):
    model, parameters = torch.nn.Module(), {id(x): torch.nn.Parameter(x) for x in state.values()}
    for name, x in state.items():
        *path, last = name.split(".")
        owner = model
        for step in path:
            if not hasattr(owner, step):
                owner.add_module(step, torch.nn.Module())
            owner = getattr(owner, step)
        owner.register_parameter(last, parameters[id(x)])
    return fully_shard(model, mesh=mesh).state_dict()


def test_files_fill_a_model_whose_experts_are_stacked_and_back():
    weights, state = file_weights(), in_memory(file_weights(1), torch.bfloat16)
    sync(weights, state)
    assert_same({0: state}, {0: in_memory(weights, torch.bfloat16)})

    back = file_weights(2)
    sync(in_memory(weights), back)
    assert_same({0: back}, {0: weights})


def test_one_name_of_a_tie_is_enough_on_either_side():
    x = numbered([3])
    for names in (["a"], ["b"], ["a", "b"]):
        target = {name: torch.zeros(3) for name in names}
        sync({"a": x, "b": x}, target)
        assert all(torch.equal(y, x) for y in target.values())
    tied = torch.zeros(3)
    sync({"b": x}, {"a": tied, "b": tied})
    assert torch.equal(tied, x)


def test_ignored_keys_and_other_values_are_left_alone():
    target = {"w": torch.zeros(2), "a._scale": torch.ones(()), "note": "text"}
    with affinec.prepare_state_dicts({"w": numbered([2]), "step": 3}, target, ignore=["*._scale"]) as transfer:
        transfer.run()
    assert (target["w"].tolist(), target["a._scale"].item()) == ([1, 2], 1)
    assert transfer.ignored == ["step", "a._scale", "note"]


X = torch.zeros(2)


@pytest.mark.parametrize(
    ("source", "target", "options", "message"),
    [
        ({"a": X, "b": X + 1}, {"a": X + 2}, {}, "source has `b`, which the target lacks"),
        ({"weight": X}, {"wieght": X + 1}, {}, "did you mean `weight`"),
        ({"a": X}, {"a": torch.zeros(3)}, {}, r"\[3\] in the target and \[2\]"),
        ({"a": X + 1, "b": X + 2}, {"a": X, "b": X}, {}, "same memory in the target"),
        ({"a": X}, {"a": X.long()}, {}, "only floating types"),
        ({"a": X.to("meta")}, {"a": X}, {}, "meta device"),
        ({"a": X.to_sparse()}, {"a": X}, {}, "not a dense tensor"),
        ({"a": X.cfloat()}, {"a": X}, {}, "`a` is stored as c64 and f32"),
        ({"state": {0: {"step": X}}}, {"a": X}, {}, "nests tensors"),
        ({0: X}, {"a": X}, {}, "must be strings"),
        (X, {"a": X}, {}, "not a Tensor"),
        ({"a": X}, {}, {}, "no process holds a tensor of the target"),
        ({"a": X}, {}, {"target_preset": "vllm", "config": TIED}, "weights lack"),
        ({"a": X}, None, {"target_preset": "fsdp"}, "must pass a dict"),
        ({"a": X}, {}, {"target_preset": "fsdp:dp=2"}, r"2 ranks, but the target is on the processes \[0\]"),
        ({"a": X}, {"a": X + 1, "b": X + 2}, {"target_preset": "hf"}, "`b`, which `hf` does not know"),
        ({"a": X}, {"a": X + 1}, {"target_preset": "hf:dtype=f16"}, "has the dtype torch.float32"),
        ({"a": X}, {"a": X + 1}, {"source_preset": "hf"}, "no model_type"),
    ],
)
def test_bad_input_is_refused(source, target, options, message):
    with pytest.raises(affinec.AffinecError, match=message):
        sync(source, target, **options)


def check_fsdp_into_presets(rank, weights, state):
    # New buffers, on the first processes.
    shards = {}
    sync(state, shards, target_preset="vllm:tp=2,dtype=bf16", config=TIED)
    expected = sliced(TIED, {name: x.bfloat16() for name, x in weights.items()}, "vllm:tp=2")
    assert_same({rank: shards}, {rank: expected.get(rank, {})})

    # An engine's own buffers, wherever they are: in another dtype, and with the tied head that its state dict lists.
    theirs = sliced(TIED, {name: x.half() for name, x in weights.items()}, "vllm:tp=2,ep=2")[rank // 2]
    shards = {name: torch.full_like(x, -1) for name, x in theirs.items()} if rank % 2 else {}
    options = {"target_preset": "vllm:tp=2,ep=2", "config": TIED} if shards else {}
    sync(state, shards and shards | {HEAD: shards[EMBEDDING]}, **options)
    assert_same({rank: shards}, {rank: theirs if rank % 2 else {}})

    shards = {}
    sync(state, shards, target_preset="hf:at=3", config=TIED)
    assert_same({rank: shards}, {rank: weights if rank == 3 else {}})


def check_presets_as_sources(rank, state):
    weights = file_weights(1)
    trainer = sliced(TIED, weights, "megatron:tp=2,pp=2")[rank]
    sync(trainer, state, source_preset="megatron:tp=2,pp=2", config=TIED)
    assert_same({0: {name: x.full_tensor() for name, x in state.items()}}, {0: in_memory(weights)})

    shards = {}
    sync(trainer, shards, source_preset="megatron:tp=2,pp=2", target_preset="vllm:tp=2,pp=2", config=TIED)
    assert_same({rank: shards}, {rank: sliced(TIED, weights, "vllm:tp=2,pp=2")[rank]})


def check_faults_raise_everywhere(rank):
    good = {"w": numbered([4])}
    with pytest.raises(affinec.InvalidMapError, match="meta device" if rank == 2 else "process 2: .*meta device"):
        sync({"w": good["w"].to("meta")} if rank == 2 else good, {"w": torch.zeros(4)})
    with pytest.raises(affinec.SpecError, match="unknown preset"):
        sync(good, {}, target_preset="fsdp:dp=4" if rank else "fdsp")
    with pytest.raises(affinec.InvalidMapError, match="process 0 has the preset `hf` and process 1 has the preset"):
        sync(good, {}, target_preset="fsdp:dp=4" if rank else "hf")
    with pytest.raises(affinec.InvalidMapError, match=r"\[4\] on process 0 and \[2\] on process 3"):
        sync(good, {"w": torch.zeros(2 if rank == 3 else 4)})
    with pytest.raises(affinec.AffinecError, match="must be a StagingBudget"):
        sync(good, {"w": torch.zeros(4)}, budget=5 if rank == 1 else None)
    if rank != 3:
        with pytest.raises(affinec.TransferError, match="process 3"):
            affinec.prepare_state_dicts(good, good, timeout=4, tag="absent")
    dist.barrier()


def check_a_busy_process_is_not_blamed(rank):
    """Process 1 takes longer than the timeout both to describe its tensors and to build the layout."""

    def slowed(module, name):
        function = getattr(import_module(module), name)

        def slow(*arguments, **keywords):
            time.sleep(2.5 if rank == 1 and patched.call_count == 1 else 0)
            return function(*arguments, **keywords)

        patched = mock.Mock(side_effect=slow)
        return mock.patch(f"{module}.{name}", patched)

    source, target = {"w": numbered([4])}, {"w": torch.zeros(4)}
    dist.barrier()
    with slowed("affinec.layouts.dtensor.exchange", "describe"), slowed("affinec.api.state_dicts", "state_layout"):
        transfer = affinec.prepare_state_dicts(source, target, timeout=2)
    with transfer:
        transfer.run()
    assert torch.equal(target["w"], source["w"])
    with slowed("affinec.layouts.dtensor.exchange", "state_layout"):
        assert affinec.Layout.from_state_dict(source, timeout=2).size == 4


def check_separate_jobs(rank, port, folder):
    """Processes 0 and 1 of the group are the server's world, and 2 and 3 the trainer's."""
    dist.destroy_process_group()
    dist.init_process_group("gloo", init_method=f"file://{folder}/job{rank // 2}", rank=rank % 2, world_size=2)
    group, mesh = affinec.connect(f"127.0.0.1:{port}", rank, 4, timeout=60), DeviceMesh("cpu", [0, 1])
    whole, trains = numbered([5, 3]), rank >= 2
    state = {
        "w": distribute_tensor(whole * trains, mesh, [Shard(int(trains))]),
        "sum": DTensor.from_local(whole * rank, mesh, [Partial()]) if trains else torch.zeros(5, 3),
    }
    with affinec.prepare_state_dicts(**{"source" if trains else "target": state}, group=group) as transfer:
        for step in (1, 2):
            transfer.run()
            if trains:
                for x in locals_of(state).values():
                    x *= 2
            else:
                assert torch.equal(state["w"].full_tensor(), step * whole)
                assert torch.equal(state["sum"], step * 5 * whole)


def all_checks(port, folder):
    rank, weights = dist.get_rank(), file_weights()
    state = fully_sharded(in_memory(weights), DeviceMesh("cpu", [0, 1, 2, 3]))
    check_fsdp_into_presets(rank, weights, state)
    check_presets_as_sources(rank, state)
    check_faults_raise_everywhere(rank)
    check_a_busy_process_is_not_blamed(rank)
    check_separate_jobs(rank, port, folder)
    return True


def test_state_dicts_on_4_processes(tmp_path):
    port = free_port()
    assert launch(all_checks, 4, port, str(tmp_path)) == [True] * 4
