"""Every call into transformers. It is imported when it is first needed, and never runs a model's own code."""

import contextlib
import copy
import importlib.util
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from affinec.errors import SpecError

# Keys that would have transformers fetch code or weights.
_FETCHING = {"auto_map", "custom_pipelines", "quantization_config", "use_pretrained_backbone", "use_kernels"}
_BY_PREFERENCE = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")
_OTHER_HEADS = (
    "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLASSIFICATION",
    "QUESTION_ANSWERING",
    "MASKED_LM",
    "PRETRAINING",
    "IMAGE_CLASSIFICATION",
    "AUDIO_CLASSIFICATION",
    "CTC",
)


class UnknownModelError(SpecError):
    """transformers is not installed, or cannot build this model."""


def class_name(module: object) -> str | None:
    """The model of transformers that a module is. FSDP2 and users make subclasses."""
    own = (kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers.models."))
    return next((kind.__name__ for kind in own), None)


def config_of(module: object) -> dict[str, Any]:
    """The config of a live model of transformers, which names the class that it really is. Empty for other modules."""
    config = getattr(module, "config", None)
    if config is None or not hasattr(config, "to_dict"):
        return {}
    return config.to_dict() | {"architectures": [class_name(module) or type(module).__name__]}


def _transformers() -> Any:
    if importlib.util.find_spec("transformers") is None:
        raise UnknownModelError("transformers is not installed", help="pip install 'transformers>=5'")
    import transformers

    if int(transformers.__version__.split(".")[0]) < 5:
        raise UnknownModelError(
            f"transformers {transformers.__version__} is too old", help="pip install -U transformers"
        )
    return transformers


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """transformers warns of kernels and settings that matter only to a model that runs."""
    logging = _transformers().logging
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(level)


def _model_class(config: Mapping[str, Any]) -> Any:
    transformers = _transformers()
    from transformers.models.auto import modeling_auto

    kind, named = str(config.get("model_type")), config.get("architectures")
    names = [str(name) for name in named] if isinstance(named, list | tuple) else []
    if not names:
        tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in _BY_PREFERENCE]
        names = [table[kind] for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES) if kind in table]
    elif names[0].endswith("ForCausalLM"):  # old configs spell it `LLaMAForCausalLM`
        names.append(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind, ""))
    for name in names:
        found = getattr(transformers, name, None) if isinstance(name, str) and name.isidentifier() else None
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    what = f"the architecture `{names[0]}`" if names else f"the model_type `{kind}`"
    raise UnknownModelError(
        f"transformers {transformers.__version__} does not know {what}",
        help="a later transformers may; code that comes with a model is never run",
    )


def classes_with_heads(kind: str) -> list[str]:
    """The names of a `model_type`'s classes that do not generate text. The one with no head comes last."""
    from transformers.models.auto import modeling_auto

    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {}) for task in _OTHER_HEADS]
    return [table[kind] for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES) if isinstance(table.get(kind), str)]


def _offline(config: Any) -> Any:
    if not isinstance(config, Mapping):
        return copy.deepcopy(config)
    kept = (key for key in config if key not in _FETCHING and "_implementation" not in str(key))
    return {key: _offline(config[key]) for key in kept}


def outside_zero3() -> contextlib.AbstractContextManager[Any]:
    """Under DeepSpeed's ZeRO-3, transformers would else partition each new model, which all processes must join."""
    from transformers import modeling_utils

    return getattr(modeling_utils, "set_zero3_state", contextlib.nullcontext)()


def meta_model(config: Mapping[str, Any]) -> Any:
    """The model with no data, in bf16, so that what it always holds in f32 stands out."""
    if not config.get("model_type") and not config.get("architectures"):
        raise UnknownModelError("the config has no `model_type`")
    with _quiet():
        try:
            model_class = _model_class(config)
            with torch.device("meta"), outside_zero3():
                return model_class._from_config(
                    model_class.config_class.from_dict(_offline(config)), dtype=torch.bfloat16
                )
        except UnknownModelError:
            raise
        except Exception as error:
            why = " ".join(str(error).split())[:300]
            raise UnknownModelError(f"transformers cannot build this config: {type(error).__name__}: {why}") from None


def saved(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors that `save_pretrained` makes of some in memory."""
    from transformers.core_model_loading import revert_weight_conversion

    with _quiet():
        return revert_weight_conversion(model, state)


def loaded(model: Any, files: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The tensors in memory that `from_pretrained` makes of some in files. It leaves out those it has no place for."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms, memory, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    results: dict[str, torch.Tensor] = {}
    started: dict[str, Any] = {}
    for key in sorted(files, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, memory)
        if name not in memory and key in memory:
            name, pattern = key, None
        if name in memory and pattern is None:
            results.setdefault(name, files[key])
        elif name in memory:
            if name not in started:
                started[name] = copy.deepcopy(by_pattern[pattern])
            started[name].add_tensor(name, key, pattern, files[key])
    with _quiet():
        for name, converter in started.items():
            made = converter.convert(name, model=model, config=model.config)
            results |= {key: value[0] if isinstance(value, list) else value for key, value in made.items()}
    return results
