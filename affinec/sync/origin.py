"""What a worker's model was started from: its config, and its files if those are at hand."""

import contextlib
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from affinec.errors import TransferError
from affinec.files.text import read_json
from affinec.quant.configs import KEY, has_static_activations
from affinec.quant.recognise import is_calibrated
from affinec.sync.needs import ModelFacts


class ModelOrigin(NamedTuple):
    model: str  # its folder, or its name on the Hub
    revision: str | None
    config: Any  # of transformers, as the engine has made it
    dtype: torch.dtype

    def facts(self) -> ModelFacts:
        storage = {"dtype": str(self.dtype), KEY: self._quantization()}
        storage, values = json.loads(json.dumps([storage, self.config.to_dict()], default=str, skipkeys=True))
        return ModelFacts(self._read(lambda file, name: file.get_slice(name).get_shape()), storage, values)

    def calibrated_scales(self, tensors: Collection[str]) -> dict[str, torch.Tensor]:
        """Those of the modules that the trainer fills. No trainer can compute them, and repacking needs them."""
        if not (settings := self._quantization()):
            return {}
        scales = self._read(lambda file, name: file.get_tensor(name).clone(), is_calibrated)
        lacks_scales = has_static_activations({KEY: settings}) and not any(map(is_calibrated, (*scales, *tensors)))
        if lacks_scales and not self._read(lambda *_: None):  # files may rightly have none, for scales by token
            raise TransferError(
                f"each update must load its calibrated scales again, but it cannot read the files of {self.model}",
                help="keep the safetensors files that it was started from where every worker can read them",
            )
        modules = {name[:at] for name in tensors if scales for at, letter in enumerate(name) if letter == "."}
        return {name: x for name, x in scales.items() if name not in tensors and name.rpartition(".")[0] in modules}

    def _quantization(self) -> Any:
        configs = self.config, self.config.get_text_config()
        settings: Any = next(filter(None, (getattr(each, KEY, None) for each in configs)), None)
        if not settings and (path := self._folder() / "hf_quant_config.json").is_file():
            return read_json(path)  # ModelOpt's, which SGLang does not put into the config
        return getattr(settings, "to_dict", lambda: settings)()

    def _folder(self) -> Path:
        from huggingface_hub import try_to_load_from_cache  # every engine has it, and safetensors

        cached = None
        with contextlib.suppress(ValueError):  # it is no name on the Hub
            if not Path(self.model).is_dir():
                cached = try_to_load_from_cache(self.model, "config.json", revision=self.revision)
        return Path(cached).parent if isinstance(cached, str) else Path(self.model)

    def _read(self, take: Callable[[Any, str], Any], chosen: Callable[[str], bool] = bool) -> dict[str, Any]:
        """Something of each chosen tensor in the files. It is empty if they cannot be read."""
        from safetensors import SafetensorError, safe_open

        found: dict[str, Any] = {}
        try:
            for path in self._folder().glob("*.safetensors"):
                with safe_open(path, "pt") as file:
                    found |= {name: take(file, name) for name in filter(chosen, file.keys())}
        except (OSError, ValueError, SafetensorError):
            return {}
        return found
