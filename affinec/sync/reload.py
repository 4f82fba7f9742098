"""The state of a worker's weights, and the steps of an update. All but `survey` run on the engine's thread."""

import threading
from collections.abc import Mapping, Sequence

from affinec.errors import TransferError, some
from affinec.ir.dtypes import as_dtype
from affinec.ir.layout import Tensor
from affinec.sync.buffers import Buffers, wait_for_device
from affinec.sync.engine import WorkerEngine
from affinec.sync.instalments import group_by_layer
from affinec.sync.needs import Needs, Refusal
from affinec.sync.served_model import FrozenWeights, ServedModel, sample_of
from affinec.sync.survey import survey_models


class WorkerWeights:
    def __init__(self, engine: WorkerEngine) -> None:
        self.engine = engine
        self.last_update: list[str] | None = []
        """The name and the version of the last update. It is empty before the first, and None while they are mixed."""
        self._reloading: ServedModel | None = None
        self._frozen: FrozenWeights | None = None  # copies, from the start of a reload until one succeeds
        self._surveying = threading.Lock()
        self._surveyed: tuple[object, list[ServedModel] | Refusal] | None = None

    def survey(self, tensors: Mapping[str, Tensor], ignore: Sequence[str], asleep: bool) -> list[ServedModel] | Refusal:
        """The way to fill the models. For an engine that is not tested, a second one follows to check it with."""
        question = list(tensors.values()), list(ignore), asleep
        with self._surveying:
            if not self._surveyed or self._surveyed[0] != question:  # a trainer that joins again asks the same
                self._surveyed = question, self._survey(tensors, ignore, asleep)
            return self._surveyed[1]

    def _survey(
        self, tensors: Mapping[str, Tensor], ignore: Sequence[str], asleep: bool
    ) -> list[ServedModel] | Refusal:
        engine = self.engine
        own = engine.origin().calibrated_scales(tensors)
        loaded = {**tensors, **{name: Tensor(name, as_dtype(x.dtype), tuple(x.shape)) for name, x in own.items()}}
        with engine.configured():
            surveys = survey_models(engine.models, loaded, ignore, asleep)
        for survey in surveys:
            if reason := survey.model.why_not_reloadable(survey.coverage):
                raise TransferError(reason)
            if survey.refusal:
                return survey.refusal
        samples = [set()] if engine.is_tested else [set(), sample_of(surveys[0], loaded)]
        return [ServedModel(surveys, tensors, own, engine.device, sample) for sample in samples]

    def start(self, served: ServedModel) -> None:
        """From here they are mixed, until `finish`."""
        self.abort()
        self.engine.begin_update()
        if self._frozen is None:
            self._frozen = {key: each.to("cpu", copy=True) for key, each in served.frozen_weights().items()}
        self.last_update, self._reloading = None, served
        served.start_reload()

    def take(self, served: ServedModel, prefetched: Buffers) -> None:
        """Begins a reload, and writes all that was prefetched."""
        self.start(served)
        served.views()  # which `write` copies into
        for names in group_by_layer(prefetched).values():
            served.write({name: prefetched[name] for name in names})

    def repack(self) -> None:
        served, self._reloading = self._reloading, None
        assert served and self._frozen is not None
        wait_for_device(served.device)
        served.finish_reload()
        # An engine repacks all that it has, and would do so a second time to these.
        for (model, name), weight in served.frozen_weights().items():
            if (model, name) not in self._frozen:
                raise TransferError(
                    f"`{name}` cannot be left out, as an update that broke off was writing it",
                    help="run once without ignoring it, or restart the server",
                )
            weight.copy_(self._frozen[model, name])
        wait_for_device(served.device)

    def finish(self, update: str, version: str) -> None:
        self.engine.end_update(version)
        self.last_update, self._frozen = [update, version], None

    def abort(self) -> None:
        served, self._reloading = self._reloading, None
        if served:
            served.abort_reload()


def compare_digests(ours: Mapping[str, bytes], loaders: Mapping[str, bytes]) -> None:
    if differing := [name for name in loaders if ours.get(name) != loaders[name]]:
        raise TransferError(
            f"after affinec's update, {some(differing)} differ from what the engine's own loader gives",
            help="use a release of the engine that affinec's docs list",
        )


def needs_of(found: list[ServedModel] | Refusal) -> list[Needs]:
    return [Needs.refused(*found)] if isinstance(found, Refusal) else [served.needs for served in found]
