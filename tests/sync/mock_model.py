"""A worker's model with a real `load_weights`, and a reload that spoils it and then repacks it."""

from types import SimpleNamespace

import torch

from affinec.sync.engine import Reloadable, WorkerEngine
from affinec.sync.needs import ModelFacts


class MockModule(torch.nn.Module):
    """It has its worker's share of every tensor's rows. Its loader negates those whose names end in one of `whole`.

    A tensor may stand for a shape, and then gives its dtype too.
    """

    def __init__(self, shapes, rank, size, whole=()):
        super().__init__()
        self.rank, self.whole = rank, whole
        for name, shape in shapes.items():
            module, (*path, last) = self, name.split(".")
            for part in path:
                module = module._modules.setdefault(part, torch.nn.Module())
            like = shape if torch.is_tensor(shape) else torch.empty(shape)
            weight = like.new_zeros(len(like) // size, *like.shape[1:])
            module.register_parameter(last, torch.nn.Parameter(weight, requires_grad=False))

    def load_weights(self, tensors):
        parameters = dict(self.named_parameters())
        for name, tensor in tensors:
            if name in parameters:
                part = tensor.narrow(0, self.rank * len(parameters[name]), len(parameters[name]))
                parameters[name].data.copy_(-part if name.endswith(self.whole) else part)


class MockModel(Reloadable):
    """Outside a reload each weight is upside down, and in new memory."""

    def __init__(self, module, config, layerwise):
        super().__init__(module, config)
        self.writes_in_place = not layerwise
        self.reloading, self.reloads, self.surveys, self.loads = False, 0, 0, []
        self.on_reload = self.on_load = self.on_repack = lambda: None

    @property
    def parameters(self):
        return dict(self.module.named_parameters())

    def skeleton(self):
        self.surveys += 1
        return super().skeleton()

    def start_reload(self, coverage):
        self.reloading, self.loads = True, []
        self.reloads += 1
        self.spoil()
        self.on_reload()

    def spoil(self):
        for parameter in self.module.parameters():
            parameter.data.fill_(torch.nan if parameter.is_floating_point() else 77)

    def load(self, tensors):
        assert self.reloading
        self.on_load()
        self.loads.append(dict(tensors))  # kept until the end, as a layerwise reload may

    def finish_reload(self, written):
        self.module.load_weights(item for load in self.loads for item in load.items())
        self.on_repack()
        self.repack()
        self.reloading = False

    def repack(self):
        for parameter in self.module.parameters():
            parameter.data = parameter.data.flip(0)

    def as_loaded(self):
        return {
            name: each.flip(0) * (-1 if name.endswith(self.module.whole) else 1)
            for name, each in self.parameters.items()
        }


class MockEngine(WorkerEngine):
    def __init__(self, shapes, rank, size, whole=(), layerwise=False, ties_head=False, storage=(), config=(), **traits):
        files = traits.pop("files", {})
        hf_config = type("Config", (), {"tie_word_embeddings": ties_head})
        model = MockModel(MockModule(shapes, rank, size, whole), hf_config, layerwise)
        super().__init__([model], torch.device("cpu"), (0, rank), size)
        self._facts = ModelFacts(files, dict(storage), dict(config))
        vars(self).update(traits)

    def origin(self):
        return SimpleNamespace(facts=lambda: self._facts, calibrated_scales=lambda _: {})
