"""SGLang's side of a sync. docs/sglang.md is the manual, and `affinec/sync/` has all that does not name SGLang.

on a trainer                connect.py
in the tokenizer manager    scheduler.py
in a worker                 model.py
for a module that repacks   repacking.py notes what that does, and module_reload.py does it again, with
                            reload_memory.py and held_values.py

SGLang calls a worker's process a scheduler. Here that word is the sync's, for what admits a server's requests.
"""

import os
import pkgutil
from importlib import import_module

HANDLER = "affinec"
SWITCH = "AFFINEC_SGLANG"

_MANAGERS = "sglang.srt.managers"


def register() -> None:
    """The entry point. SGLang calls it in each of its processes, and goes on if it raises."""
    if os.environ.get(SWITCH) != "1":
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    model, repacking, scheduler = (import_module(f"{__name__}.{each}") for each in ("model", "repacking", "scheduler"))
    # A plain handler of /plugin_weight_update is reached only inside an update, and its reply carries no data.
    front, updater = "tokenizer_control_mixin.TokenizerControlMixin", "weight_updater.SchedulerWeightUpdaterManager"
    hooks = {
        f"{_MANAGERS}.{front}.plugin_weight_update": scheduler.around_plugin_route,
        f"{_MANAGERS}.{front}.collective_rpc": scheduler.around_collective_rpc,
        f"{_MANAGERS}.tokenizer_manager.TokenizerManager.pause_generation": scheduler.around_pause,
        f"{_MANAGERS}.tokenizer_manager.TokenizerManager.continue_generation": scheduler.around_continue,
        f"{_MANAGERS}.scheduler.Scheduler.handle_rpc_request": model.around_rpc_request,
        f"{_MANAGERS}.scheduler_components.{updater}.plugin_weight_update": model.around_plugin_update,
        "sglang.srt.model_loader.loader._initialize_model": repacking.around_building,
    }
    # All or none. SGLang would skip a target that a later release lacks, and a sync could then miss a repacking.
    for target in hooks:
        pkgutil.resolve_name(target)
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
