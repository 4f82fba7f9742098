"""Tells a model from what a trainer saves beside it, by the keys of the nested dicts that held them."""

import re
from collections.abc import Mapping

KeyPath = tuple[str, ...]
"""The keys that lead to an entry, outermost first."""

NOT_THE_MODEL, NOT_TENSORS = "are not part of the model", "are not tensors"
"""Reasons for `Checkpoint.leave_out`."""

_MODEL = re.compile(r"(model|module|net|network)(_?state)?(_dict)?|state_dict")
_TRAINING = re.compile(
    r"(opt|optim|optimizer|(lr_)?scheduler|data_?loader|(grad_)?scaler|rng|train_state)s?(_?state)?s?(_dict)?(_?\d+)?"
)
_FLAT_TRAINING = re.compile(r"(optim|optimizer)\.(state|param_groups)\.")
"""For keys that were joined before they were saved. It is narrow, since a model may have a module of any name."""

_OF_A_PARAMETER = re.compile(r"step|(max_)?exp_(avg|inf)(_sq)?|momentum_buffer|square_avg")
"""What torch's optimizers keep in `state`, whatever the key above that."""


def find_model(paths: Mapping[str, KeyPath]) -> dict[str, str]:
    """The model's entries among some tensors: the name that each has among them, by its name in the model."""
    kept = {name: path for name, path in paths.items() if not is_training_state(path)} or paths
    containers = {path[:-1] for path in kept.values()}
    named = [container for container in containers if container and _MODEL.fullmatch(container[-1])]
    if len(named) == 1 and not any(other[:-1] == named[0] for other in containers):
        return {path[-1]: name for name, path in kept.items() if path[:-1] == named[0]}
    if len(containers) == 1:
        return {path[-1]: name for name, path in kept.items()}
    return {name: name for name in kept}


def is_training_state(path: KeyPath) -> bool:
    if path[-3:-2] == ("state",) and _OF_A_PARAMETER.fullmatch(path[-1]):
        return True
    return any(map(_TRAINING.fullmatch, path[:-1])) or bool(_FLAT_TRAINING.match(path[0]))
