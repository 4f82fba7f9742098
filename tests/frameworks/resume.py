"""Real trainers take two steps on 2 processes, and the third on 3, from what affinec makes of their checkpoints.

    python -m tests.frameworks.resume FOLDER

A run is a trainer and a kind of model. Its step goes to FOLDER/RUN, and its weights after a third step that it takes
without stopping to FOLDER/RUN.pt. Those of a resumed run, or its error, go to FOLDER/CASE.pt.
"""

import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import affinec
from tests.checkpoint.training import loss_at, new_model, new_scheduler, train, two_groups

CASES = {
    # The run that was saved, the format that it is converted to (None for no conversion), and the trainer that resumes.
    "ZeRO-1": ("zero1 tied", "deepspeed", "zero1"),
    "ZeRO-2 with experts": ("zero2 moe", "deepspeed", "zero2"),
    "ZeRO-3": ("zero3 tied", "deepspeed", "zero3"),
    "ZeRO-2 to 3 with experts": ("zero2 moe", "deepspeed", "zero3"),
    "two rates at stage 2": ("zero-rates3 tied", "deepspeed", "zero-rates2"),
    "two rates at stage 3, set by the script": ("zero-rates3 tied", "deepspeed", "zero-set-rates3"),
    "two rates at stage 3": ("zero-rates3 tied", "deepspeed", "zero-rates3"),
    "stage 2 without load_universal": ("zero2 moe", "deepspeed", "zero-plain2"),
    "stage 3 without load_universal": ("zero2 moe", "deepspeed", "zero-plain3"),
    "ZeRO-3 to FSDP2": ("zero3 tied", "dcp", "fsdp2"),
    "ZeRO-2 into FSDP2": ("zero2 moe", None, "fsdp2"),
    "ZeRO-3 to verl": ("zero3 tied", "verl:dp=3", "verl"),
    "universal of stage 2 into FSDP2": ("zero2 moe universal", None, "fsdp2"),
    "universal of stage 3 to FSDP2": ("zero3 tied universal", "dcp", "fsdp2"),
    "FSDP2": ("fsdp2 moe", "dcp", "fsdp2"),
    "FSDP2 to ZeRO-2": ("fsdp2 moe", "deepspeed", "zero2"),
    "FSDP2 to verl with experts": ("fsdp2 moe", "verl:dp=3", "verl"),
    "verl": ("verl tied", "verl:dp=3", "verl"),
    "verl into FSDP2": ("verl tied", None, "fsdp2"),
    "verl with experts in one group": ("verl-whole moe", "verl:dp=3", "verl-whole"),
    "verl under FSDP1": ("verl-fsdp1 tied", "verl:dp=3", "verl-whole"),
    "verl under FSDP1 with use_orig_params": ("verl-orig moe", "verl:dp=3", "verl-whole"),
}


class Zero:
    def __init__(self, name, model, resumes):
        import deepspeed

        stage = {
            "stage": int(name[-1]),
            "sub_group_size": 500,
            "round_robin_gradients": name == "zero1" and not resumes,
        }
        config = {"train_batch_size": dist.get_world_size(), "zero_optimization": stage, "gradient_clipping": 0}
        config["checkpoint"] = {"load_universal": resumes and "plain" not in name}
        config["zero_allow_untested_optimizer"] = True
        self.sets_rates, optimizer = "set-rates" in name, two_groups(model)
        if "rates" in name:
            optimizer.param_groups[1]["lr"] *= 3
        self.engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, lr_scheduler=new_scheduler(optimizer), config=config
        )

    def step(self, number):
        self.engine.backward(loss_at(self.engine, number))
        self.engine.step()

    def save(self, folder):
        self.engine.save_checkpoint(folder, client_state={"epoch": 4})

    def load(self, folder):
        _, client_state = self.engine.load_checkpoint(folder)
        assert self.engine.global_steps == 2 and client_state.get("epoch", 4) == 4
        if self.sets_rates:
            saved = torch.load(folder / "zero/optimizer_state.pt")["param_groups"]
            for group, own in zip(self.engine.optimizer.param_groups, saved, strict=True):
                group["lr"] = own["lr"]

    def weights(self):
        from deepspeed.utils import safe_get_full_fp32_param

        whole = safe_get_full_fp32_param if self.engine.zero_optimization_stage() == 3 else torch.Tensor.detach
        return {name: whole(each) for name, each in self.engine.module.named_parameters()}


class Fsdp2:
    def __init__(self, name, model, resumes):
        self.model = self.sharded(
            name, model, init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("fsdp",))
        )
        # verl's own optimizer has one group.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01) if "-" in name else two_groups(self.model)
        self.scheduler = new_scheduler(self.optimizer)

    def sharded(self, name, model, mesh):
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=mesh)
        return model

    def step(self, number):
        train(self.model, self.optimizer, [number], self.scheduler)

    def entries(self):
        weights, state = get_state_dict(self.model, self.optimizer)
        return {"model": weights, "optim": state, "lr_scheduler": self.scheduler.state_dict()}

    def save(self, folder):
        dcp.save(self.entries(), checkpoint_id=folder)

    def load(self, folder):
        dcp.load(entries := self.entries(), checkpoint_id=folder)
        set_state_dict(self.model, self.optimizer, model_state_dict=entries["model"], optim_state_dict=entries["optim"])
        self.scheduler.load_state_dict(entries["lr_scheduler"])

    def weights(self):
        if isinstance(self.model, FullyShardedDataParallel):
            with FullyShardedDataParallel.summon_full_params(self.model):
                return {name: each.detach().clone() for name, each in self.model.named_parameters()}
        return {name: each.full_tensor().detach() for name, each in self.model.named_parameters()}


class Verl(Fsdp2):
    def sharded(self, name, model, mesh):
        if name not in ("verl-fsdp1", "verl-orig"):
            return super().sharded(name, model, mesh)
        options = {"device_id": torch.device("cpu"), "device_mesh": mesh, "use_orig_params": name == "verl-orig"}
        return FullyShardedDataParallel(
            model, auto_wrap_policy=ModuleWrapPolicy([type(model.model.layers[0])]), **options
        )

    def manager(self):
        from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

        return FSDPCheckpointManager(self.model, self.optimizer, self.scheduler)

    def save(self, folder):
        self.manager().save_checkpoint(str(folder / "global_step_2" / "actor"), global_step=2)

    def load(self, folder):
        self.manager().load_checkpoint(str(folder))


def trainer(name, kind, resumes):
    kinds = {"zero": Zero, "fsdp": Fsdp2, "verl": Verl}
    return kinds[name[:4]](name, new_model(kind, blank=resumes), resumes)


def start(root):
    for name, kind in sorted({tuple(run.split()[:2]) for run, _, _ in CASES.values()}):
        run = trainer(name, kind, resumes=False)
        for number in range(3):
            if number == 2:
                run.save(root / f"{name} {kind}")
            run.step(number)
        torch.save(run.weights(), root / f"{name} {kind}.pt" if dist.get_rank() == 0 else os.devnull)
        if dist.get_rank() == 0 and name[:4] != "verl":
            new_model(kind).config.save_pretrained(root / f"{name} {kind}")


def resume(root):
    for case, (saved, to, name) in CASES.items():
        try:
            run = trainer(name, saved.split()[1], resumes=True)
            if to:
                run.load(root / case)
            else:
                progress = affinec.load_into(root / saved, run.model, optimizer=run.optimizer)
                run.scheduler.load_state_dict(progress.scheduler)
                assert progress.iteration == 2
            run.step(2)
            result = {
                "weights": run.weights(),
                "lr": (run.engine if name[:4] == "zero" else run).optimizer.param_groups[0]["lr"],
            }
        except Exception:
            result = traceback.format_exc()
        torch.save(result, root / f"{case}.pt" if dist.get_rank() == 0 else os.devnull)


def make_universal(root, run):
    from deepspeed.checkpoint import ds_to_universal

    step, out = root / run / "global_step2", root / f"{run} universal"
    sys.argv[1:] = ["--input_folder", str(step), "--output_folder", str(out / "step"), "--inject_missing_state"]
    sys.argv += ["--num_extract_workers", "1", "--num_merge_workers", "1"]
    ds_to_universal.main(ds_to_universal.parse_arguments())
    (out / "config.json").write_bytes((root / run / "config.json").read_bytes())


def work(rank, size, function, root):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    dist.init_process_group("gloo", f"file://{root}/store-{size}", rank=rank, world_size=size)
    function(root)
    dist.barrier()


def convert(_, root):
    for run in ("zero1 tied", "zero2 moe", "zero3 tied"):
        make_universal(root, run)
    for case, (saved, to, _) in CASES.items():
        if to:
            affinec.convert(root / saved, root / case, to, optimizer=True)


def main(root):
    os.environ["DS_ACCELERATOR"] = "cpu"
    sys.path.append(f"{sys.prefix}/verl")
    torch.set_num_threads(1)
    # The processes are forked, and share the slow imports.
    import deepspeed.comm.torch  # noqa: F401
    import verl.utils.checkpoint.fsdp_checkpoint_manager  # noqa: F401

    for kind in ("tied", "moe"):
        new_model(kind)
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile C++
    torch.multiprocessing.start_processes(work, (2, start, root), nprocs=2, start_method="fork")
    torch.multiprocessing.start_processes(convert, (root,), start_method="fork")
    torch.multiprocessing.start_processes(work, (3, resume, root), nprocs=3, start_method="fork")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
