"""Short runs that DCP has saved with their optimizer, for the tests of resuming."""

import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

from tests.checkpoint.models import assert_equal, dcp_folder
from tests.checkpoint.training import CONFIGS, new_model, new_scheduler, train, two_groups

OPTIMIZERS = {
    "AdamW": two_groups,
    "amsgrad": lambda model: two_groups(model, torch.optim.Adam, amsgrad=True),
    "fused": lambda model: two_groups(model, fused=True),
    "RAdam": lambda model: two_groups(model, torch.optim.RAdam),
    "NAdam": lambda model: two_groups(model, torch.optim.NAdam),
    "momentum": lambda model: two_groups(model, torch.optim.SGD, momentum=0.9),
    "SGD": lambda model: two_groups(model, torch.optim.SGD),
}


def saved_run(folder, kind="tied", make_optimizer=two_groups, flatten=False, **others):
    """Two steps, saved by DCP. Returns the model and the optimizer."""
    model = new_model(kind)
    scheduler = new_scheduler(optimizer := make_optimizer(model))
    train(model, optimizer, range(2), scheduler)
    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flatten))
    entries = {"model": weights, "optimizer": state, "scheduler": scheduler.state_dict(), "step": 2}
    dcp_folder(folder, CONFIGS[kind], entries | others)
    return model, optimizer


def dcp_load(entries, folder):
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        dcp.load(entries, checkpoint_id=folder, no_dist=True)
    return entries


def assert_same_run(one, other):
    """Each is a model and its optimizer."""
    assert_equal(one[0].state_dict(), other[0].state_dict())
    (_, state), (_, wanted) = get_state_dict(*one), get_state_dict(*other)
    assert_equal(state["state"], wanted["state"])
    assert state["param_groups"] == wanted["param_groups"]
