"""Writes the files of one role, such as the actor, that verl's checkpoint manager loads under FSDP2."""

import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from affinec.errors import TransferError
from affinec.formats.archive_output import STRIDED, ArchiveFrame, ArchiveWriter, torch_dtype, torch_size, value_archive
from affinec.formats.base import Output, OutputFile, OutputOptions
from affinec.formats.pickle_output import Constructed, Global, Instance
from affinec.formats.state import with_role
from affinec.geometry.columns import ints
from affinec.ir.dtypes import DType
from affinec.ir.layout import LayoutIR, Shape
from affinec.layouts.builder import row_major
from affinec.model.description import HEAD

FSDP_CONFIG = "fsdp_config.json"

_DTENSOR, _SPECS = Global("torch.distributed.tensor", "DTensor"), "torch.distributed.tensor._dtensor_spec"


def rank_file(kind: str, size: int, rank: int) -> str:
    return f"{kind}_world_size_{size}_rank_{rank}.pt"


def _mesh(size: int, rank: int) -> Constructed:
    """verl's mesh of all ranks, which the loaded one must equal.

    What a `DeviceMesh` holds changes with each release of torch, so its constructor makes it, with no collective. Its
    device is that of the torch that loads it, and its group the default one, which is called "0".
    """
    device = Constructed(
        Global("builtins", "getattr"), (Constructed(Global("torch._C", "_get_accelerator"), ()), "type")
    )
    kind = Global("torch.distributed.device_mesh", "DeviceMesh")
    keywords = {"mesh_dim_names": ("fsdp",), "_init_backend": False, "_rank": rank}
    with_keywords = Constructed(Global("functools", "partial"), (kind,), state=(kind, (), keywords, None))
    state = {"_dim_group_names": ["0"], "_coordinate_on_dim": (rank,)}
    return Constructed(with_keywords, (device, list(range(size))), state)


class _RankArchive(ArchiveWriter):
    """One rank's file of shards."""

    def __init__(self, layout: LayoutIR, rank: int) -> None:
        super().__init__()
        self._layout, self._rank, self._mesh = layout, rank, self.shared(_mesh(layout.size, rank))
        self._spec = cache(self._new_spec)
        self.buffers: list[int] = []

    def shard(self, number: int, whole: Shape | None) -> Constructed:
        """A buffer, as a DTensor if it is cut from a `whole`."""
        buffer = self._layout.buffers[number]
        assert buffer.dtype is not None
        self.buffers.append(number)
        local = self.tensor(buffer.dtype, buffer.shapes[buffer.spread.variant_of(self._rank) or 0])
        if whole is None:
            return local
        cpu = Constructed(Global("torch", "device"), ("cpu",))
        wrapper = (_DTENSOR, torch_dtype(buffer.dtype), whole, row_major(whole), 0, STRIDED, cpu, False)
        fields = (None, {"_local_tensor": local, "_spec": self._spec(buffer.dtype, whole)})
        rebuild = Global("torch._utils", "_rebuild_wrapper_subclass")
        return Constructed(Global("torch._tensor", "_rebuild_from_type_v2"), (rebuild, _DTENSOR, wrapper, fields))

    def _new_spec(self, dtype: DType, whole: Shape) -> Any:
        placements = (Instance(Global("torch.distributed.tensor.placement_types", "Shard"), {"dim": 0}),)
        meta = Constructed(Global(_SPECS, "TensorMeta"), (torch_size(whole), row_major(whole), torch_dtype(dtype)))
        return self.shared(Constructed(Global(_SPECS, "DTensorSpec"), (self._mesh, placements, meta)))


class VerlOutput(Output):
    takes_state = needs_order = True
    side_folder = "huggingface/"

    def __init__(self, layout: LayoutIR, options: OutputOptions) -> None:
        super().__init__(layout, options)
        if dict(layout.mesh).get("dp") != layout.size:
            raise TransferError("verl is written for FSDP2 over all ranks", help="give only their number: verl:dp=8")
        self._numbers = {buffer.name: number for number, buffer in enumerate(layout.buffers)}
        parameters = options.state.parameters if options.state else {}
        self._roles = {with_role(name, role): (name, role) for name in parameters for role in parameters[name].roles}
        self._whole = {name: self._whole_shape(name) for name in self._numbers if name not in self._roles}
        for part in range(2 if options.state else 1):
            for rank in range(layout.size):
                name, frame, buffers = self._archive(part, rank)
                self.files.append(frame.file(name, rank, part, ints(buffers)))

    def _whole_shape(self, name: str) -> Shape | None:
        """None for what FSDP2 does not cut: a module's buffers. On one rank, only the optimizer tells those apart."""
        buffer, state = self.layout.buffers[self._numbers[name]], self.options.state
        is_cut = len(buffer.shapes) > 1 if self.layout.size > 1 else state is None or name in state.parameters
        shapes = [buffer.shapes[variant] for variant in buffer.spread.variants.tolist()]
        return (sum(shape[0] for shape in shapes), *shapes[0][1:]) if is_cut and shapes[0] else None

    def _archive(self, part: int, rank: int) -> tuple[str, ArchiveFrame, list[int]]:
        """It is made again to seal the file: those of many ranks would not fit in memory."""
        writer, name = _RankArchive(self.layout, rank), rank_file(("model", "optim")[part], self.layout.size, rank)
        value = self._optimizer(writer) if part else self._model(writer)
        return name, writer.frame(value, name.removesuffix(".pt")), writer.buffers

    def _model(self, writer: _RankArchive) -> dict[str, Any]:
        model = {name: writer.shard(self._numbers[name], whole) for name, whole in self._whole.items()}
        return model | {n: model[twin] for n, twin in self.options.tied.items() if twin in model and n not in model}

    def _optimizer(self, writer: _RankArchive) -> dict[str, Any]:
        """As `optimizer.state_dict()`. Its loader goes by position; the names are for whoever reads it next."""
        state = self.options.state
        assert state
        members = [state.members(number) for number in range(len(state.groups))]
        if len(members) == 1 and state.trainer != "verl":
            # verl's own optimizer has the frozen parameters too. A head with no state is a tie that no config names.
            cut = {name for name, whole in self._whole.items() if whole} - {HEAD}
            members = [[name for name in self._whole if name in cut or name in state.parameters]]
        positions = {name: number for number, name in enumerate(name for names in members for name in names)}
        saved = {
            positions[name]: {key: writer.number(value) for key, value in parameter.scalars.items()}
            for name, parameter in state.parameters.items()
            if parameter.scalars or parameter.roles
        }
        for buffer in sorted(self._roles, key=self._numbers.__getitem__):
            name, role = self._roles[buffer]
            saved[positions[name]][role] = writer.shard(self._numbers[buffer], self._whole[name])
        groups = [
            group | {"params": [positions[name] for name in names], "param_names": names}
            for group, names in zip(state.torch_groups(), members, strict=True)
        ]
        return {"state": saved, "param_groups": groups}

    def seal(self, file: OutputFile) -> Mapping[int, bytes]:
        return self._archive(file.part, file.rank)[1].parts

    def index_files(self, left_out: list[str]) -> Mapping[str, bytes]:
        size, state, files = self.layout.size, self.options.state, {}
        if state:  # with no `rng`, the manager leaves the generators as they are
            extra = value_archive({"lr_scheduler": state.scheduler, "global_step": state.iteration})
            files = {rank_file("extra_state", size, rank): extra for rank in range(size)}
        return files | {FSDP_CONFIG: json.dumps({"FSDP_version": 2, "world_size": size}, indent=4).encode()}
