"""Reads the settings of a live Megatron model, so that they can be held against its config."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from affinec.layouts.dtensor.group_state import GroupState
from affinec.layouts.presets.computation import Values
from affinec.layouts.presets.megatron_settings import RECORDED, RunSettings, fit_to_run
from affinec.layouts.presets.preset import Preset

_OF_THE_MODEL = ("position_embedding_type", "rotary_base", "rotary_percent")
"""Arguments of `GPTModel`. Latent attention goes by its config instead."""


def fitted_to_runs(sides: dict[str, GroupState], reports: Sequence[Mapping[str, Values]]) -> dict[str, GroupState]:
    """The sides, with presets that fit their models. Each report has some process's `live_settings` by side."""
    runs = {name: values for report in reports for name, values in report.items() if values}
    if len(runs) == 2 and runs["source"] == runs["target"]:
        return sides  # both compute the same from the same buffers, whatever the config says
    for name, values in runs.items():
        if (side := sides[name]).preset and side.config:
            run = RunSettings(f"the {name}'s Megatron model", values)
            sides = sides | {name: replace(side, preset=fit_to_run(side.preset, run, side.config))}
    return sides


def fitted_to_modules(preset: Preset, modules: Sequence[torch.nn.Module], config: Values) -> Preset:
    """The same for a target that one process loads on its own."""
    values = live_settings(modules)
    return fit_to_run(preset, RunSettings("the target's Megatron model", values), config) if values else preset


def live_settings(modules: Sequence[torch.nn.Module]) -> dict[str, Any]:
    """Those of the first `GPTModel` among or within some modules, as JSON can hold them. Empty if there is none."""
    parts = (part for module in modules for part in module.modules())
    model: Any = next((part for part in parts if hasattr(part, "rotary_percent") and hasattr(part, "decoder")), None)
    if model is None:
        return {}
    values = {name: getattr(model.config, name) for name in RECORDED if hasattr(model.config, name)}
    if not values.get("multi_latent_attention"):
        values |= {name: getattr(model, name) for name in _OF_THE_MODEL if hasattr(model, name)} | _rope_scaling(model)
    return {name: getattr(value, "__name__", None) if callable(value) else value for name, value in values.items()}


def _rope_scaling(model: Any) -> dict[str, Any]:
    """Llama 3's factor is not kept. But it has divided the lowest frequency, where that takes over 8,192 positions."""
    rotary, is_scaled = getattr(model, "rotary_pos_emb", None), getattr(model, "rotary_scaling", False)
    interpolation = getattr(rotary, "seq_len_interpolation_factor", None)
    values = {"rope_scaling": is_scaled, "seq_len_interpolation_factor": interpolation}
    if is_scaled and rotary is not None:
        lowest = model.rotary_base ** (1 / len(rotary.inv_freq) - 1)
        if 2 * math.pi / lowest > 8192:
            values["rope_scaling_factor"] = round(lowest / float(rotary.inv_freq[-1]), 3)
    return values
