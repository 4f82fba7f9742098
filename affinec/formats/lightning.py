"""Orders the saves of a Lightning run. Each is a file of `torch.save`, or under FSDP and DeepSpeed a folder."""

import re
from pathlib import Path

from affinec.formats.archives import Archive
from affinec.formats.inputs import InputFiles
from affinec.formats.pickles import reading

SUFFIX = ".ckpt"
_STEP = re.compile(r"(?<![a-z_])step=(\d+)")
_OF_ANOTHER_RUN = re.compile(r".*-v\d+")
"""Lightning adds a version to a name that an earlier run took, so steps no longer tell which save is the latest."""


def latest_saves(folder: Path) -> list[Path]:
    """The saves of the highest step, or all the saves if they cannot be ordered."""
    saves = sorted(folder.glob(f"[!.]*{SUFFIX}"))
    if len(saves) < 2 or any(_OF_ANOTHER_RUN.fullmatch(save.stem) for save in saves):
        return saves
    steps = {save: step for save in saves if (step := _step(save)) is not None}
    if len(steps) < len(saves):
        return saves
    latest = [save for save in saves if steps[save] == max(steps.values())]
    # `last.ckpt` repeats the save that is named after its step. Any other may differ, as averaged weights do.
    is_repeated = any(_STEP.search(save.stem) for save in latest)
    return [save for save in latest if not (is_repeated and save.stem == "last")]


def _step(save: Path) -> int | None:
    if named := _STEP.search(save.stem):
        return int(named[1])
    files = [save] if save.is_file() else [*save.glob("meta.pt"), *save.glob("checkpoint/*_model_states.pt")]
    if not files:
        return None
    with reading(files[0], "Lightning"):
        state = Archive(InputFiles().add(files[0])).value
    step = state.get("global_step") if isinstance(state, dict) else None
    return step if type(step) is int else None
