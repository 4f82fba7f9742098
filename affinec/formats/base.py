"""What a checkpoint format must do. `Checkpoint` reads one, and `Output` lays one out for writing."""

import math
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from affinec.errors import FormatError, option, some
from affinec.formats.chunks import ChunkedTensors
from affinec.formats.inputs import InputFiles, Stored
from affinec.formats.manifest import Manifest
from affinec.formats.model_entries import NOT_THE_MODEL, KeyPath, find_model, is_training_state
from affinec.formats.state import TrainerState
from affinec.geometry.columns import Ints, ints
from affinec.ir.dtypes import DType
from affinec.ir.layout import LayoutIR, Shape
from affinec.layouts.presets.megatron_settings import RunSettings
from affinec.lower.spaces import AddressSpace, Loader, Reads
from affinec.model.peft_files import AdapterConfig

PART_BYTES = 5 * 10**9


_MAX_SMALL_BYTES = 1 << 20


class SmallTensor(NamedTuple):
    dtype: DType
    shape: Shape
    data: bytes


def refuse_unpublished(names: Iterable[str], ignore: Sequence[str] = ()) -> None:
    """For a target that has no place for the `unpublished` tensors of a checkpoint."""
    if lost := [name for name in names if not any(fnmatchcase(name, pattern) for pattern in ignore)]:
        message = f"the target has no place for {some(lost)}, and without them the model computes something else"
        leaving = option("ignore", "*." + lost[0].rpartition(".")[2])
        raise FormatError(message, help=f"the input's own format keeps them, and {leaving} leaves them behind")


class OutputOptions(NamedTuple):
    file_names: str = "rank"  # the key of `Checkpoint.outputs` that was asked for
    part_bytes: int = PART_BYTES  # where a format that has parts starts another file
    preset: str | None = None  # that the layout came from
    tied: Mapping[str, str] = {}  # each name that the model ties to another, and that other
    stem: str = "model"  # how the names of Hugging Face's files start
    always_index: bool = False  # whether one such file gets an index too
    header_metadata: Mapping[str, str] = {}  # of the input
    unpublished: Mapping[str, SmallTensor] = {}  # those of the input: see `Checkpoint`
    state: TrainerState | None = None  # if it is to be written. The layout then has its buffers, named by `with_role`
    expert_parallel: bool | None = None  # whether the Megatron run that resumes has it, if the user says


class OutputFile(NamedTuple):
    name: str
    rank: int
    part: int  # the same parts of all ranks are filled side by side, because they tend to read the same source
    buffers: Ints  # indices into the layout's
    offsets: Ints  # of the first byte of each of those in the file
    size: int
    data_bytes: int  # of the buffers alone


def file_parts(sizes: list[int], limit: float) -> list[slice]:
    """Runs of buffers within the limit. One that is larger stands alone."""
    starts, filled = [0], 0
    for index, size in enumerate(sizes):
        if filled and size and filled + size > limit:
            starts.append(index)
            filled = 0
        filled += size
    return list(map(slice, starts, [*starts[1:], len(sizes)]))


class Output:
    """The files of a new checkpoint. It only says which bytes go where: the caller creates, fills and flushes them."""

    keeps_unpublished = False

    takes_state = False
    """Whether it writes `options.state`."""

    needs_order = False
    """Whether the parameters of that state must come in the order of the model's."""

    side_folder = ""
    """Where the config and the tokenizer go, with a `/` at its end."""

    @classmethod
    def with_state(cls, layout: LayoutIR, state: TrainerState) -> LayoutIR:
        """The layout to write, for a format that has more buffers or other dtypes. It may add to `state.lost`."""
        return layout

    def __init__(self, layout: LayoutIR, options: OutputOptions) -> None:
        """A format fills `files`, so that each shard is in one file, contiguous and at a multiple of its width.

        Every file has its buffers in the order of `order`, which a format may change. So a run of buffers is a range
        of bytes in each file, and is written in long calls.
        """
        refuse_unpublished(() if self.keeps_unpublished else options.unpublished)
        self.layout, self.options = layout, options
        self.files: list[OutputFile] = []
        self.order = np.arange(len(layout.buffers))

    def seal(self, file: OutputFile) -> Mapping[int, bytes]:
        """The bytes of a file that are no buffer's, by offset. They go in last, so a partly filled file never opens."""
        raise NotImplementedError

    def index_files(self, left_out: list[str]) -> Mapping[str, bytes]:
        """The small files that describe the others, by name. They are written at the very end, in this order.

        `left_out` names the entries of the input that are not in the output.
        """
        return {}


class Checkpoint(AddressSpace):
    """An open checkpoint: the shards of each rank, at addresses that its `loader` reads. A format is a subclass."""

    outputs: ClassVar[Mapping[str, type[Output]]] = {}
    """How the format is written, by the value of `--file-names` that asks for it. Empty if it is only read."""

    targets: ClassVar[Mapping[str, str]] = {}
    """The names after `--to` that ask for the output of the same name, each with the preset that gives its layout."""

    joins_shards = False
    """Whether its one rank stands for many that saved parts of tensors."""

    keeps_order = False
    """Whether its buffers come in the order of the model's state dict."""

    @staticmethod
    def detect(path: Path) -> bool:
        """Whether a file or a folder is meant to be of this format, sound or not. It goes by names or first bytes."""
        raise NotImplementedError

    @staticmethod
    def own_files(names: Sequence[str]) -> list[str]:
        """Those of a folder's files that certainly belong to a checkpoint of this format. `--force` deletes them.

        It is asked of every output folder, whatever format is written, so it must not match a user's own files.
        """
        return []

    @staticmethod
    def trainer_files(names: Sequence[str]) -> list[str]:
        """As `own_files`, for a trainer's format that an export may lie beside. Only the same format replaces them."""
        return []

    def __init__(self, path: Path, prefix: str | None) -> None:
        """Opens a path that `detect` accepted. A format reads no more than it needs to set the attributes below.

        With a prefix, even an empty one, it has the entries whose names start with that, as they are stored: see
        `select`. With None it has the model alone, and leaves out what a trainer saved beside it.
        """
        self.path, self.folder = path, path if path.is_dir() else path.parent
        self.prefix, self.finds_model = prefix or "", prefix is None
        self.model_prefix = self.prefix  # what is taken off the stored names: given, or found by `select_model`
        self.has_model = True  # False if a model was looked for, and there is only a trainer's state
        self.config_folder = self.folder  # where the config and the tokenizer are, if the checkpoint has them
        self.side_weights: dict[str, Path] = {}  # files beside the model that are no part of it, by relative names
        self.header_metadata: dict[str, str] = {}  # what the safetensors that were read say of the model
        self.files = InputFiles()  # every file is read through this, which gives it addresses and notices a change
        self.chunked = ChunkedTensors()  # gives addresses to tensors that are not one run of one file
        self.ranks = [0]  # those that have files
        self.left_out: dict[str, dict[str, None]] = {}  # names of entries, by the reason: see `leave_out`
        self.unpublished: dict[str, SmallTensor] = {}  # they change what the model computes, but no config has them

        # No format sets these: see checkpoint/decide/adapters.py.
        self.adapter_config: AdapterConfig | None = None  # if its tensors are taken for an adapter
        self.merged_adapter: Checkpoint | None = None  # that is merged into its tensors as they are read

        self.state: TrainerState | None = None  # what `read_state` gave, if it was asked for

        # With neither a layout nor a preset, a checkpoint of one rank holds whole tensors.
        self.layout: LayoutIR | None = None  # if the files record it
        self.preset: str | None = None  # that describes the buffers, given the model's config: "megatron:tp=2"
        self.settings: RunSettings | None = None  # of a Megatron run, which the config must agree with
        self.manifest: Manifest | None = None  # if affinec wrote one. `layout` is then the manifest's

    def buffers(self, rank: int) -> dict[str, Stored]:
        """The shards of a rank by name, and none for a rank with no files. A short or damaged file is a FormatError.

        The address of a file's byte is the `base` of that file, from `files.add`, plus its offset.
        """
        raise NotImplementedError

    def forms(self, rank: int) -> dict[str, tuple[DType, Shape]]:
        """The dtypes and shapes of `buffers`. A format overrides it if it knows them more cheaply."""
        return {name: (stored.dtype, stored.shape) for name, stored in self.buffers(rank).items()}

    def read_state(self) -> TrainerState | None:
        """The trainer's state, from a `StateBuilder`, or None if it has no optimizer's. It is called before `buffers`.

        If the files have master weights, `buffers` and `forms` give those from here on.
        """
        return None

    def loader(self, capacity: int) -> Loader:
        """Reads the addresses of `files` and of `chunked`."""
        return self.chunked.loader(self.files.load, capacity)

    def read_small(self, stored: Stored) -> SmallTensor:
        if (nbytes := math.prod(stored.shape) * stored.dtype.size) > _MAX_SMALL_BYTES:
            raise FormatError(f"{stored.path} has {stored.dtype}{list(stored.shape)} where a small tensor should be")
        memory = np.zeros(nbytes, np.uint8)
        self.loader(_MAX_SMALL_BYTES)(Reads(*ints([[stored.address], [nbytes], [0]])), memory)
        return SmallTensor(stored.dtype, stored.shape, memory.tobytes())

    def missing(self, rank: int) -> str:
        """The message for a rank that has no file."""
        return f"{self.path} holds one rank, and has no rank {rank}"

    def home(self, rank: int) -> Path:
        """What a message calls the place of a rank's buffers."""
        return self.path

    def leave_out(self, reason: str, names: Iterable[str]) -> None:
        """Notes entries that are not read. `reason` follows the words "because they"."""
        if found := dict.fromkeys(names):
            self.left_out.setdefault(reason, {}).update(found)

    def take_back(self, names: Iterable[str]) -> None:
        """Undoes `leave_out`, for entries of the trainer's state."""
        names = set(names)
        left = {why: dict.fromkeys(n for n in found if n not in names) for why, found in self.left_out.items()}
        self.left_out = {why: found for why, found in left.items() if found}

    def select(self, names: list[str]) -> dict[str, str]:
        """Applies the prefix: the names in the files, by the names that they go by here."""
        others = [name for name in names if not name.startswith(self.prefix)]
        if others and others == names and len(self.ranks) == 1:
            raise FormatError(f"no tensor of {self.path} starts with `{self.prefix}`", help=f"it has {some(names)}")
        self.leave_out(f"do not start with `{self.prefix}`", others)
        return {name[len(self.prefix) :]: name for name in names if name.startswith(self.prefix)}

    def select_model(self, paths: Mapping[str, KeyPath]) -> dict[str, str]:
        """As `select`, for the tensors of nested dicts that may hold more than a model. No prefix finds that."""
        if not self.finds_model:
            return self.select(list(paths))
        names = find_model(paths)
        self.has_model = not all(map(is_training_state, paths.values()))
        self.model_prefix = next((name.removesuffix(short) for short, name in names.items()), "")
        kept = set(names.values())
        self.leave_out(NOT_THE_MODEL, (name for name in paths if name not in kept))
        return names
