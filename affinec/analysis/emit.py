"""A text form of each stage, for reading. A block is written `(extents) @offset [strides]`, in elements."""

from collections.abc import Iterator

from affinec.check.witness import describe_ranks
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import ints, rows_of
from affinec.ir.layout import LOCAL, LOGICAL, LayoutIR
from affinec.ir.plan import Plan
from affinec.schedule.expand.process import RECEIVE, SEND
from affinec.schedule.expand.steps import steps_of
from affinec.schedule.program import ProgramIR


def _extents(blocks: Blocks, row: int) -> str:
    return f"({' x '.join(str(extent) for extent in blocks.shape[row] if extent > 1) or 1})"


def _place(blocks: Blocks, row: int, space: int, base: int = 0) -> str:
    return f"@{blocks.offset[row, space] + base} {blocks.strides[row, space][blocks.shape[row] > 1].tolist()}"


def layout_text(layout: LayoutIR) -> Iterator[str]:
    yield f"layout {layout.name} on mesh({', '.join(f'{axis} = {size}' for axis, size in layout.mesh)})"
    for buffer in layout.buffers:
        for variant, ranks in enumerate(buffer.spread.ranks_by_variant):
            yield f"  {buffer.name} : {buffer.dtype}{list(buffer.shapes[variant])} on {describe_ranks(ranks)}"
            for part in buffer.parts:
                blocks = part.pieces.of(variant)
                stored = "" if part.scale == 1 else f" times {part.scale}"
                stored += "".join(f" partial over {layout.mesh[axis][0]}" for axis in part.partial)
                for row in range(len(blocks)):
                    local, logical = _place(blocks, row, LOCAL, part.base), _place(blocks, row, LOGICAL)
                    yield f"    {_extents(blocks, row)} {local} = {part.tensor} {logical}{stored}"
            blocks = buffer.padding.of(variant) if buffer.padding else Blocks.empty(2)
            for row in range(len(blocks)):
                yield f"    {_extents(blocks, row)} {_place(blocks, row, LOCAL)} = padding"


def plan_text(plan: Plan) -> Iterator[str]:
    yield f"plan {plan.source.name} -> {plan.target.name}: {plan.copies} copies"
    for batch in plan.batches:
        template, others = batch.template, len(batch.tensors) - 1
        yield f"  {plan.tensors[batch.tensors[0]].name}" + (f", and {others} more alike" if others else "")
        for region in range(len(template.regions)):
            yield f"    {_extents(template.regions, region)} {_place(template.regions, region, LOGICAL)}"
            members = template.members(ints([region]))[1]
            blocks = template.blocks(members)
            for row, (use, variant) in enumerate(zip(template.use[members], template.variant[members], strict=True)):
                buffer = plan.buffers[batch.buffers[0, use]]
                place = f"{buffer.name} {_place(blocks, row, LOCAL, batch.bases[0, use])}"
                ranks = describe_ranks(buffer.spread.ranks_by_variant[variant])
                yield f"      {'from' if use < template.sources else 'to  '} {place} on {ranks}"


def schedule_text(program: ProgramIR) -> Iterator[str]:
    for process in program.transfer_schedule.processes:
        mine = program.schedule(process)
        yield f"process {process}: copies {mine.local_copy_bytes} bytes locally, stages {mine.staging_bytes}"
        lines = []
        for direction, messages in zip((SEND, RECEIVE), steps_of(mine).messages, strict=True):
            payload = mine.payloads[direction]
            chunks, direct = payload.count_chunks(messages), payload.direct(messages)
            columns = messages.round, messages.peer, messages.end - messages.begin, chunks, direct
            for number, peer, nbytes, count, is_direct in rows_of(*columns):
                action = f"send {nbytes} bytes to" if direction == SEND else f"receive {nbytes} bytes from"
                how = f"{count} {'chunks' if count > 1 else 'chunk'}, {'direct' if is_direct else 'staged'}"
                lines.append((number, direction, peer, f"  round {number}: {action} {peer}, {how}"))
        yield from (line[-1] for line in sorted(lines))
