"""Layouts, as users get them. Each source of layouts is imported when it is used: some need torch, and some lark."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from affinec.errors import SpecError
from affinec.files.text import read_text
from affinec.ir.layout import LayoutIR, Spec


class Layout(LayoutIR):
    """The buffers of every rank of a mesh: a shard map."""

    @staticmethod
    def from_affine_maps(maps: Mapping[str, Mapping[str, Any]], dtype: object = None) -> Layout:
        """Reads DeepSpeed's stored affine maps, by tensor name. `dtype` is one for all, or a mapping by name."""
        from affinec.layouts.deepspeed.maps import read_maps

        return public_layout(read_maps(maps, dtype))

    @staticmethod
    def from_preset(preset: str, config: object) -> Layout:
        """The layout of a preset such as "vllm:tp=4". `config` is a dict, a path or a transformers config."""
        from affinec.layouts.presets.specs import Preset, as_config, preset_layout

        return public_layout(preset_layout(as_config(config), Preset.parse(preset)))

    @staticmethod
    def from_state_dict(
        state_dict: Mapping[str, Any] | None,
        *,
        like: Layout | None = None,
        ignore: Sequence[str] = (),
        group: Any = None,
        timeout: float = 300,
    ) -> Layout:
        """Reads DTensors and whole tensors. Every process of the group calls it, and all get the same layout.

        With `like`, the keys stand for that layout's tensors, through ties and stacked experts.
        """
        from affinec.layouts.dtensor.exchange import read_layout

        return public_layout(read_layout(state_dict, like, ignore, group, timeout))

    def to_affine_maps(self) -> dict[str, dict[str, Any]]:
        """The layout in DeepSpeed's stored form, by tensor name."""
        from affinec.layouts.deepspeed.maps import write_maps

        return write_maps(self)


def public_layout(layout: LayoutIR) -> Layout:
    """The same value, with the methods that reach above the IR."""
    return layout if isinstance(layout, Layout) else Layout.of(**vars(layout))


def load(path: str | os.PathLike[str], params: Mapping[str, object] | None = None, *, config: object = None) -> Spec:
    """Reads a `.shard` file. `params` overrides its params with values or their text, and `config` fills them.

    `config` is a dict, a path or a transformers config.
    """
    return parse(read_text(path, SpecError), params, os.fspath(path), config=config)


def parse(
    text: str, params: Mapping[str, object] | None = None, file: str = "<spec>", *, config: object = None
) -> Spec:
    """Reads a spec from text. Errors name `file`, and imports are relative to its folder."""
    from affinec.layouts.dsl.load import load_spec
    from affinec.layouts.presets.specs import as_config

    spec = load_spec(text, params, file, as_config(config))
    return Spec(public_layout(spec.source), public_layout(spec.target), spec.params)
