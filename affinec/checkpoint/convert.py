"""Rewrites a checkpoint in another layout: check everything, stream the files, and publish them."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from affinec.checkpoint.console import note, note_limits, progress_bar, warn
from affinec.checkpoint.decide.adapters import AdapterUse, with_adapter_applied
from affinec.checkpoint.decide.advice import advise_on_output
from affinec.checkpoint.decide.checks import check_output, check_spec_buffers
from affinec.checkpoint.decide.conversion import read_weights
from affinec.checkpoint.decide.layouts import Input, Opened
from affinec.checkpoint.decide.output_files import output_contents
from affinec.checkpoint.decide.state import state_output
from affinec.checkpoint.decide.ties import tied_buffers
from affinec.checkpoint.decide.weights import Choices, Weights
from affinec.checkpoint.execute.destination import Destination
from affinec.checkpoint.execute.executor import fill
from affinec.checkpoint.execute.overflow import OverflowGuard
from affinec.checkpoint.execute.replicas import describe_conflicts, differing, readers_of_replicas
from affinec.checkpoint.execute.scales import ScaledLowering
from affinec.checkpoint.execute.workers import DEFAULT_MEMORY, Workers, share_memory
from affinec.checkpoint.execute.writer import FileWriter, OutputFiles, dealt
from affinec.cluster.agreement import ALONE, all_or_none, connected
from affinec.cluster.control import Control
from affinec.cluster.launch import torchrun_group, torchrun_rank
from affinec.errors import FormatError, TransferError, option
from affinec.formats.base import Output, OutputFile, OutputOptions
from affinec.formats.inputs import InputFile
from affinec.formats.registry import outputs
from affinec.ir.layout import LayoutIR
from affinec.layouts.presets.specs import Preset
from affinec.lower.gather import LoadCopier
from affinec.model.transformers.child import one_child
from affinec.plan.planner import plan_transfers

_MAX_GROUP = 16
_MIN_WIDTH = 64 << 10
"""Up to `_MAX_GROUP` files are filled side by side, as long as each gets this much of a window."""

_COPY_BYTES = 1 << 20
_TIMEOUT = 1800.0  # seconds of silence after which a process counts as stalled


class Request(NamedTuple):
    """What the user asks of a conversion, besides its input and its place."""

    to: Preset | None  # with no dtype; None if the input has a spec, which gives the target
    choices: Choices
    options: OutputOptions
    memory: int = DEFAULT_MEMORY
    alone: bool = True  # even under torchrun

    @property
    def casts(self) -> bool:
        """Whether a tensor may get another dtype."""
        return self.to is None or self.choices.dtype is not None


def convert(input: Input, destination: Destination, request: Request) -> Output | None:
    """Converts, together with the other processes if torchrun started this one. Process 0 gets the output."""
    alone = request.alone or torchrun_rank() is None or os.environ["WORLD_SIZE"] == "1"
    with (
        nullcontext(ALONE) if alone else torchrun_group() as group,
        connected(group, _TIMEOUT, "conversion") as control,
    ):
        with all_or_none(control):
            opened = input.open()
            destination.check(filter(None, [input.path, input.spec, input.config_path, input.adapter]))
            conversion = decide(opened, input, request)
        if control.process == 0:
            conversion.report(request.memory)
        conversion.run(destination, control, *share_memory(request.memory))
        return conversion.output if control.process == 0 else None


def decide(opened: Opened, input: Input, request: Request) -> Conversion:
    with input.naming_config(opened.checkpoint), one_child():
        use = AdapterUse(request.memory, request.options.file_names, casts=request.casts)
        opened = with_adapter_applied(opened, input, request.choices.base_only, use)
        weights, target = read_weights(opened, request.to, request.choices, request.memory)
    if request.to is not None:
        weights = check_output(weights, target, request.choices)
    elif request.options.file_names == "hf" and target.size == 1:
        weights = check_spec_buffers(weights, target, request.choices)
    weights = advise_on_output(weights, request.options.file_names, request.to)
    return Conversion(weights, target, request.options, input.config_path, request.choices)


class Conversion:
    """Making one plans it, and writes nothing."""

    def __init__(
        self, weights: Weights, target: LayoutIR, options: OutputOptions, config_path: Path | None, choices: Choices
    ) -> None:
        self.weights = weights
        self._checkpoint = checkpoint = weights.checkpoint
        source, whole, state = state_output(weights, target, options.file_names)
        self.plan, self._choices = plan_transfers(source, whole), choices
        options, copied, self._written = output_contents(weights, target, options, config_path, choices.base_only)
        unpublished = {name: each for name, each in checkpoint.unpublished.items() if name not in weights.left_behind}
        options = options._replace(tied=tied_buffers(weights, target), unpublished=unpublished, state=state)
        self.output = outputs()[options.file_names](whole, options)

        self._copied = {name: checkpoint.files.add(path) for name, path in copied.items()}
        # In order: what makes the folder look complete comes last.
        self._written |= self.output.index_files([name for names in checkpoint.left_out.values() for name in names])
        for name in [*self._written, *(file.name for file in self.output.files)]:
            self._copied.pop(name, None)

    def report(self, memory: int) -> None:
        note_limits(self._checkpoint, memory)
        for text in self.weights.notes:
            note(text)
        for text in self.weights.warnings:
            warn(text)
        for text in state.notes() if (state := self.output.options.state) else ():
            note(text)

    def run(self, destination: Destination, control: Control, threads: int, window: int) -> None:
        """Reads the checkpoint's files."""
        self.check_same_everywhere(control)
        self._compare_replicas(control, threads, window)
        self.write(destination, control, partial(self._fill_share, destination, control, threads, window))

    def write(self, destination: Destination, control: Control, fill_share: Callable[[], None]) -> None:
        """Process 0 makes the partial folder, each process fills its share of the files, and process 0 publishes."""
        with ExitStack() as stack:
            with all_or_none(control):
                if control.process == 0:
                    destination.check([self._checkpoint.path, *self._checkpoint.files.by_path])
                    names = [*(file.name for file in self.output.files), *self._copied, *self._written]
                    stack.enter_context(destination.building(sum(file.size for file in self.output.files), names))
            # Not under `all_or_none`, where the others would hear of a failure only after all their own work.
            if not destination.draft.is_dir():
                raise _unshared(destination, control.process)
            fill_share()
            control.agree()
            with all_or_none(control):
                if control.process == 0:
                    self._finish(destination)

    def check_same_everywhere(self, control: Control) -> None:
        sizes = repr([(file.name, file.size) for file in self.output.files]).encode()
        digests = control.agree(hashlib.sha256(b"".join([sizes, *self._written.values()])).hexdigest())
        with all_or_none(control):
            if others := [process for process, digest in digests.items() if digest != digests[0]]:
                raise TransferError(f"processes 0 and {others[0]} were given different conversions", processes=others)

    def _compare_replicas(self, control: Control, threads: int, window: int) -> None:
        """Only one replica is converted, so the others must be the same. Each process compares a share."""
        readers, share = readers_of_replicas(self.plan), slice(control.process, None, control.size)
        total = sum(reader.nbytes for reader in readers) // control.size
        shown = bool(readers) and control.process == 0
        with all_or_none(control), progress_bar("comparing replicas", total, shown) as progress:
            found = differing(readers, self._checkpoint, Workers(self._checkpoint, threads, window, progress), share)
            if found and not self._choices.allow_mismatch:
                raise FormatError(
                    describe_conflicts(found),
                    help="check that the layout is the one that the files were saved in, and that they are of one "
                    f"step; {option('allow_mismatch', True)} takes the first of the two",
                )
        if found:
            warn(f"{describe_conflicts(found)}\nof each two, the first is taken")

    def _fill_share(self, destination: Destination, control: Control, threads: int, window: int) -> None:
        files = OutputFiles(self.output)
        groups = list(_groups(self.output.files, control, window))
        total = sum(self.output.files[number].data_bytes for group in groups for number in group)
        with control.busy(), progress_bar("converting", total, wanted=control.process == 0) as progress:
            lowering = ScaledLowering(self.plan, self._checkpoint, files, LoadCopier())

            def tick(done: int) -> None:
                control.tick()  # raises if another process has failed
                progress(done)

            help = f"choose a wider dtype, or leave the tensor as it is with {option('keep_dtype')}"
            narrows = self._choices.dtype is not None or self._checkpoint.merged_adapter
            guard = OverflowGuard(LoadCopier(), self.plan.tensors, help) if narrows else None
            workers = Workers(self._checkpoint, threads, window, tick, guard)
            for group in groups:
                shards = np.concatenate([files.shards[number] for number in group])
                with files.creating(group, destination.create, window) as writers:
                    for assignments in lowering.assignments(shards, self.output.order, workers):
                        fill(assignments, files, workers)
                    workers.run(partial(self._seal, self.output.files[number], writers[number]) for number in group)
        self._checkpoint.files.check_unchanged()
        if guard and (text := guard.underflows()):
            warn(text)

    def _seal(self, file: OutputFile, writer: FileWriter, *_: object) -> int:
        for offset, data in self.output.seal(file).items():
            writer.write(offset, memoryview(data))
        writer.flush()
        return 0

    def _finish(self, destination: Destination) -> None:
        if not all((destination.draft / file.name).exists() for file in self.output.files):
            raise _unshared(destination, 0)
        for name, file in self._copied.items():
            _copy(file, destination, name)
        for name, data in self._written.items():
            with destination.create(name, len(data)) as writer:
                writer.write(0, memoryview(data))
                writer.flush()
        destination.publish()


def _copy(file: InputFile, destination: Destination, name: str) -> None:
    with destination.create(name, file.size) as writer:
        for offset in range(0, file.size, _COPY_BYTES):
            writer.write(offset, memoryview(file.read(offset, min(_COPY_BYTES, file.size - offset))))
        writer.flush()


def _unshared(destination: Destination, process: int) -> TransferError:
    message = f"process {process} does not see what the others write in {destination.path.parent}"
    return TransferError(message, help="give all processes the same output, on a file system that they share")


def _groups(files: list[OutputFile], control: Control, window: int) -> Iterator[list[int]]:
    """This process's files, in the groups that it fills side by side.

    A file has one writer, because network file systems do not promise to merge the writes of several hosts.
    """
    mine = [number for number, process in dealt(files, control.size).items() if process == control.process]
    size = max(2, min(_MAX_GROUP, window // _MIN_WIDTH))
    for _, same_part in itertools.groupby(mine, lambda number: files[number].part):
        while group := list(itertools.islice(same_part, size)):
            yield group
