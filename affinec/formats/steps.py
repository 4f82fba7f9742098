"""Finds the weights of the latest step, and the folders around them, in the folder that a trainer was told to save in.

Other weights are passed over only where something says that they are older: a tracker, a step's number, or for the
weights in a run's own folder, that one `Trainer` saved them and its steps. Anywhere else the user must choose.
"""

import filecmp
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from affinec.errors import FormatError
from affinec.files.model_config import ADAPTER_CONFIG, CONFIG
from affinec.files.text import read_json, read_text
from affinec.formats.dcp_output import METADATA
from affinec.formats.deepspeed import Zero
from affinec.formats.deepspeed_universal import LATEST, LATEST_UNIVERSAL, Universal
from affinec.formats.file_names import has_own_name, is_training_state, is_weights
from affinec.formats.inputs import choices_error, inside
from affinec.formats.lightning import SUFFIX, latest_saves
from affinec.formats.manifest import MANIFEST

_ITERATION = "latest_checkpointed_iteration.txt"  # Megatron's and verl's: a number, or "release"
_TRAINERS_ARGUMENTS = "training_args.bin"  # transformers' `Trainer` puts them beside each model that it saves
_STEP = re.compile(r"(step|global_step|checkpoint|iter)[-_]?(\d+)")
_LIKE_A_STEP = re.compile(r"(?<![a-z])(checkpoint|ckpt|step|iter|epoch|final|best|last|latest)s?(?![a-z])", re.I)
_LIGHTNING_RUN = re.compile(r"version_\d+")

_OF_A_STEP = (
    *("actor", "policy", "huggingface", "dist_ckpt", "pytorch_model_fsdp_0"),
    *("sharded", "weights", "model", "adapter"),
)
"""Folders in which trainers keep a step's model."""
_TRAINED_ROLES = ("actor", "policy", "model")
_OF_A_RUN = ("checkpoint", "checkpoints", "lightning_logs")
_OTHER_ROLES = ("critic", "value", "ref", "reference", "reward")

_MAX_NESTING = 8


def _is_step(path: Path) -> bool:
    return bool(_STEP.fullmatch(path.name)) or path.name == "release" or path.suffix == SUFFIX


def _entries(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]


def is_like_a_step(name: str) -> bool:
    """As `checkpoint-final` and `best` are."""
    return _LIKE_A_STEP.search(name) is not None


class Search:
    """Goes down from the folder of a run. `format_of` gives the format of a path that is a checkpoint, else None.

    In each folder it lists all that could be the latest model. It goes on if that is one, and refuses if they are more.
    """

    def __init__(self, format_of: Callable[[Path], object]) -> None:
        self._format_of = format_of
        self.passed_over: dict[str, list[str]] = {}  # the names of the other steps, by that of the one that was taken

    def find(self, path: Path) -> Path:
        """The checkpoint, or else the place where the search ended."""
        for _ in range(_MAX_NESTING):
            if not path.is_dir():
                break
            if self._is_checkpoint(path):
                self._refuse_newer_steps(path)
                break
            if not (choices := self._choices(path)):
                break
            if len({choice.resolve() for choice in choices}) > 1:
                raise choices_error(f"{path} has several checkpoints, and nothing says which is the latest", choices)
            taken = choices[0]
            if others := [step.name for step in _entries(path) if _is_step(step) and step.resolve() != taken.resolve()]:
                self.passed_over[taken.name] = others
            path = taken
        return path

    def _choices(self, folder: Path) -> list[Path]:
        """What could be the latest model, in a folder that is no checkpoint itself."""
        unnumbered = self._unnumbered(folder)
        if tracked := _tracked_step(folder):
            later = filter(self._weights_in, _steps_after(tracked, folder))
            # A tracker orders all that its own trainer saved, under any names.
            foreign = [each for each in unnumbered if not self._has_format_of(each, tracked)]
            return [tracked, *later, *foreign]
        if latest := _highest_steps(folder) + latest_saves(folder):
            return latest + unnumbered
        if any(each.name in _OF_A_STEP or _has_steps(each) for each in unnumbered):
            return _may_be_trained(unnumbered)
        # No trainer's weights have a usual name. An export may; and an error from within an empty folder says more.
        usual = [folder / name for name in (*_OF_A_STEP, *_OF_A_RUN) if (folder / name).is_dir()]
        if unnumbered and not usual:
            raise choices_error(f"{folder} holds no checkpoint of its own, and no step with a number", unnumbered)
        return list(filter(self._weights_in, usual)) or usual[:1]

    def _refuse_newer_steps(self, folder: Path) -> None:
        """The weights in a run's own folder may be its result, or those that it started from."""
        if _is_step(folder) or {"trainer_state.json", LATEST} <= set(os.listdir(folder)):
            return  # transformers saves DeepSpeed's step within its own, after the weights
        if not (steps := list(filter(self._weights_in, _steps_in(folder)))):
            return
        own = _own_file(folder)
        last = [step for step in steps if set(steps).isdisjoint(_steps_after(step, folder))]
        # Under a name of its own, a file may be no model.
        if newer := [step for step in last if has_own_name(own.name) or not _is_result_after(folder, step)]:
            choices = newer if Universal.detect(folder) else [own, *newer]  # no one file stands for that
            raise choices_error(f"{folder} has weights of its own, and others that may be newer", choices)
        self.passed_over[own.name] = [step.name for step in steps]

    def _is_checkpoint(self, folder: Path) -> bool:
        """A value head that lies beside the folder of the model is none."""
        if not self._format_of(folder):
            return False
        names = _weights_names(folder)
        has_only_side_weights = names and all(map(has_own_name, names)) and not (folder / METADATA).exists()
        models = (folder / name for name in _OF_A_STEP if name != "adapter")
        return not (has_only_side_weights and any(map(self._weights_in, models)))

    def _unnumbered(self, folder: Path) -> list[Path]:
        """What has weights and no step's number. An export of affinec's, in the run's folder, is not the run's."""
        entries = (entry for entry in _entries(folder) if not (_is_step(entry) or is_training_state(entry.name)))
        own = (entry for entry in entries if is_like_a_step(entry.name) or not os.path.exists(entry / MANIFEST))
        return list(filter(self._weights_in, own))

    def _weights_in(self, path: Path, depth: int = _MAX_NESTING) -> Path | None:
        """Some checkpoint that a search from here could end at."""
        if not os.path.isdir(path):
            return path if has_own_name(path.name) and is_like_a_step(path.name) and path.is_file() else None
        if not os.access(path, os.R_OK | os.X_OK):  # such as `lost+found`
            return None
        if self._format_of(path):
            return path
        for entry in _entries(path) if depth else ():
            is_searched = entry.name in _OF_A_STEP or is_like_a_step(entry.name) or _has_steps(entry)
            if is_searched and (found := self._weights_in(entry, depth - 1)):
                return found
        return None

    def _has_format_of(self, path: Path, tracked: Path) -> bool:
        """A universal checkpoint counts as ZeRO's, as it was made of one of those steps."""
        own, theirs = (self._format_of(self._weights_in(each) or each) for each in (path, tracked))
        return own is theirs or (own, theirs) == (Universal, Zero)


def _may_be_trained(folders: list[Path]) -> list[Path]:
    """All but a critic and its kin. verl's `dist_ckpt` repeats `huggingface`, or has what that leaves out."""
    has_export = any(folder.name == "huggingface" for folder in folders)
    return [each for each in folders if each.name not in _OTHER_ROLES and not (has_export and each.name == "dist_ckpt")]


def _steps_in(folder: Path) -> list[Path]:
    """The folders in which a trainer may have saved the model, by their names or by a tracker."""
    steps = {e for e in _entries(folder) if is_like_a_step(e.name) or _has_steps(e) or e.name in _TRAINED_ROLES}
    with suppress(FormatError):  # a tracker may have been copied along with the weights
        steps.update(filter(None, [_tracked_step(folder)]))
    return sorted(filter(Path.is_dir, steps))


def _weights_names(folder: Path) -> list[str]:
    return [name for name in sorted(os.listdir(folder)) if is_weights(name) and not is_training_state(name)]


def _has_steps(folder: Path) -> bool:
    return folder.name in _OF_A_RUN or _LIGHTNING_RUN.fullmatch(folder.name) is not None


def _is_result_after(folder: Path, step: Path) -> bool:
    """`Trainer.save_model` puts the result in the run's folder. The files' times would not outlast a copy."""
    ours, theirs = folder / _TRAINERS_ARGUMENTS, step / _TRAINERS_ARGUMENTS
    return ours.is_file() and theirs.is_file() and filecmp.cmp(ours, theirs, shallow=False)


def _own_file(folder: Path) -> Path:
    """The file that stands for the checkpoint in a folder, and for none of the steps in it."""
    weights = _weights_names(folder)
    # In the order in which a folder's files are taken for its model.
    names = sorted(weights, key=lambda n: (has_own_name(n), "adapter" in n, "safetensors" not in n, ".index" not in n))
    return next((folder / name for name in (MANIFEST, METADATA, *names) if (folder / name).exists()), folder)


def _numbered_steps(folder: Path) -> list[tuple[str, int, Path]]:
    """The word, the number and the folder of each."""
    matches = ((_STEP.fullmatch(path.name), path) for path in _entries(folder))
    return [(match[1], int(match[2]), path) for match, path in matches if match and path.is_dir()]


def _highest_steps(folder: Path) -> list[Path]:
    """One for each way to name a step: `step-9` and `checkpoint-10` may count different things."""
    return list({word: path for word, _, path in sorted(_numbered_steps(folder))}.values())


def _steps_after(step: Path, folder: Path) -> list[Path]:
    """Those with its word and a higher number. Megatron's `release` comes before any number."""
    own = _STEP.fullmatch(step.name) or _STEP.fullmatch(step.resolve().name)  # `latest` may be a link
    steps = sorted(_numbered_steps(folder))
    if own is None:
        return [path for _, _, path in steps] if step.name == "release" else []
    return [path for word, number, path in steps if word == own[1] and number > int(own[2])]


def _tracked_step(folder: Path) -> Path | None:
    """The step that the trainer recorded as its last whole one."""
    tracker = next(filter(os.path.lexists, (folder / name for name in (_ITERATION, LATEST, LATEST_UNIVERSAL))), None)
    if tracker is None or tracker.is_dir():  # a link, as some trainers keep
        return tracker
    if text := tracker.is_file() and read_text(tracker, FormatError).strip():
        named = [path for _, number, path in _numbered_steps(folder) if re.fullmatch(f"0*{number}", text)]
        step = named[0] if len(named) == 1 and tracker.name == _ITERATION else inside(folder, text, tracker)
        if os.path.isdir(step) and step != folder:
            return step
    fault = f"names the step `{text:.80}`, which is no folder there" if text else "names no step"
    raise FormatError(f"{tracker} {fault}", help="give the folder of one step")


def run_folders(folder: Path) -> Iterator[Path]:
    """A checkpoint's folder and the others of its run that may have a config or a tokenizer, the nearest first."""
    yield from (folder, folder / "huggingface")
    folder = Path(os.path.abspath(folder))
    is_tracked = os.path.isfile(folder.parent / LATEST) and any(folder.glob("*_model_states.pt"))
    if _is_step(folder) or _LIKE_A_STEP.match(folder.name) or folder.name in _OF_A_STEP or is_tracked:
        yield from run_folders(folder.parent)


def step_folders(folder: Path, given: Path) -> list[Path]:
    """A checkpoint's folder, and those around it up to its step's or the `given` one."""
    around = [Path(os.path.abspath(folder))]
    while around[-1].name in _OF_A_STEP:
        around.append(around[-1].parent)
    ends = (at for at, each in enumerate(around) if _is_step(each) or each == Path(os.path.abspath(given)))
    return [folder, *around[1 : max(ends, default=0) + 1]]


def config_folder(folder: Path) -> Path:
    """The checkpoint's own folder if that has a config, else the nearest of its run's that has one."""
    if os.path.lexists(folder / CONFIG):
        return folder
    return next((place for place in run_folders(folder) if _has_model_config(place)), folder)


def _has_model_config(folder: Path) -> bool:
    """A run's folder may have a `config.json` of the trainer's own, which need not be strict JSON."""
    path = folder / CONFIG
    if os.path.isfile(folder / ADAPTER_CONFIG):
        return True
    return os.path.isfile(path) and b'"model_type"' in path.read_bytes() and "model_type" in read_json(path)
