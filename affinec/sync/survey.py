"""Decides, from a trace of one model's loader, whether the trainer's tensors fill it, and which must go whole."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from affinec.errors import first_few
from affinec.ir.layout import Tensor
from affinec.sync.engine import Coverage, Reloadable
from affinec.sync.needs import Refusal, names_weight
from affinec.sync.skeleton import loadable_tensors
from affinec.sync.strided import Strided, any_overlap
from affinec.sync.tracer import LoaderError, LoaderTrace, trace_loader


class Survey(NamedTuple):
    model: Reloadable
    trace: LoaderTrace
    forms: dict[str, Strided]  # of each weight, in a reload
    frozen: list[str]  # the weights that the user has left out
    coverage: Coverage = Coverage()
    ties_head: bool = False
    note: str = ""
    refusal: Refusal | None = None

    def whole(self, also: Iterable[str] = ()) -> set[str]:
        """The tensors that go through the loader: the irregular ones, and all that share a weight with one.

        So no weight is written in two ways, and the order of the writes cannot matter.
        """
        tensors = {*also, *self.trace.irregular_tensors}
        for weight, writers in self.trace.writers.items():
            if self._needs_loader(weight):
                tensors |= writers
        return self.with_partners(tensors)

    def with_partners(self, tensors: set[str]) -> set[str]:
        """Adds to them all that share a weight with one, directly or through others."""
        weights_of = defaultdict[str, list[str]](list)
        for weight, writers in self.trace.writers.items() if tensors else ():
            for name in writers:
                weights_of[name].append(weight)
        waiting, seen = list(tensors), set[str]()
        while waiting:
            for weight in set(weights_of[waiting.pop()]) - seen:
                seen.add(weight)
                waiting += self.trace.writers[weight] - tensors
                tensors |= self.trace.writers[weight]
        return tensors

    def _needs_loader(self, weight: str) -> bool:
        trace = self.trace
        if weight in trace.irregular_weights or not trace.copied[weight] or self.model.needs_its_loader(weight):
            return True
        # An update writes the constants first, and then the copies in any order.
        return any_overlap((*trace.copied[weight], *trace.late_constants.get(weight, ())))


def survey_models(
    models: Sequence[Reloadable], tensors: Mapping[str, Tensor], ignore: Sequence[str], asleep: bool
) -> list[Survey]:
    """That of the served model, and of each draft that the trainer has tensors for."""
    served, *drafts = models
    surveys = [_Surveyor(served, ignore, asleep).survey(tensors)]
    skipped = tensors.keys() - surveys[0].trace.tensors_read
    for draft in drafts if skipped and not surveys[0].refusal else ():
        shared = {each.data_ptr() for _, each in loadable_tensors(served.module)}
        borrowed = {name for name, each in loadable_tensors(draft.module) if each.data_ptr() in shared}
        survey = _Surveyor(draft, ignore, asleep, borrowed).survey(tensors)
        if skipped & survey.trace.tensors_read or (survey.refusal and survey.refusal.tensor in skipped):
            surveys.append(survey)
    return surveys


class _Surveyor(NamedTuple):
    model: Reloadable
    ignore: Sequence[str]
    asleep: bool
    borrowed: Collection[str] = ()  # the weights that are another model's, as a draft's embedding may be

    def survey(self, tensors: Mapping[str, Tensor]) -> Survey:
        skeleton = self.model.skeleton()
        forms = {name: Strided.of(each) for name, each in loadable_tensors(skeleton)}
        try:
            trace = trace_loader(self.model.module, skeleton, tensors, self.asleep)
        except LoaderError as error:
            return self._after_failed_trace(tensors, error)
        self._forget_borrowed(trace)
        frozen, fault = self._unwritten(skeleton, trace)
        refusal = Refusal(fault) if fault else None
        coverage = self._coverage(skeleton, trace, {*frozen, *self.borrowed})
        return Survey(self.model, trace, forms, frozen, coverage, self._ties_head(skeleton), refusal=refusal)

    @staticmethod
    def _coverage(skeleton: torch.nn.Module, trace: LoaderTrace, left_out: set[str]) -> Coverage:
        counts = {name: sum(each.nbytes for each in writes) for name, writes in trace.writes.items() if writes}
        unfilled = {name for name, weight in loadable_tensors(skeleton) if counts.get(name, 0) < weight.nbytes}
        return Coverage(counts.keys() - left_out, unfilled - left_out, left_out)

    def _forget_borrowed(self, trace: LoaderTrace) -> None:
        for weight in self.borrowed:
            trace.constants.pop(weight, None)
            for name in trace.writers.pop(weight, set()) & trace.copies.keys():
                trace.copies[name] = [copy for copy in trace.copies[name] if copy.weight != weight]

    def _unwritten(self, skeleton: torch.nn.Module, trace: LoaderTrace) -> tuple[list[str], str]:
        """The frozen weights, and a fault that names the others of which an update would leave some or all alone."""
        frozen, unfilled = [], []
        for name, weight in loadable_tensors(skeleton):
            writes = trace.writes.get(name, ())
            if name in self.borrowed or self.model.is_filled(name, weight, writes):
                continue
            if writes:
                unfilled.append(f"all of `{name}`")
            elif any(names_weight(each, name) for each in self.ignore) or self.model.is_declared_frozen(name):
                frozen.append(name)
            elif not self.model.may_stay_unloaded(skeleton, name, weight):
                unfilled.append(f"`{name}`")
        if unfilled:
            return [], f"no tensor of the trainer's fills {first_few(unfilled, 5)}"
        for name in frozen:
            if reason := self.model.why_not_frozen(name):
                return [], f"`{name}` cannot be left out, as {reason}"
        return frozen, ""

    def _ties_head(self, skeleton: torch.nn.Module) -> bool:
        """An engine may also tie a head that the files have, if it equals the embedding. Some models have no head."""
        parameters = dict(skeleton.named_parameters(remove_duplicate=False))
        head = next((each for name, each in parameters.items() if name.endswith("lm_head.weight")), None)
        if head is None:
            return bool(getattr(self.model.config, "tie_word_embeddings", False))
        # A wrapper for LoRA has the head's weight under a second name.
        return any(each is head and "lm_head." not in name for name, each in parameters.items())

    def _after_failed_trace(self, tensors: Mapping[str, Tensor], error: LoaderError) -> Survey:
        survey, cause = Survey(self.model, LoaderTrace(), {}, []), error.__cause__
        if re.search("meta (tensor|device)", str(cause), re.IGNORECASE):
            survey.trace.irregular_tensors.update(tensors)
            note = "has a loader that needs the tensors' values. So all go whole, and nothing was checked beforehand"
            return survey._replace(note=note, coverage=Coverage(is_known=False))
        # vLLM goes on to list all the parameters that it has.
        text = str(cause).partition("\n")[0].partition(". The available parameters")[0][:300]
        reason = f"{type(cause).__name__}: {text}".removesuffix(": ")
        if not error.tensor:
            return survey._replace(refusal=Refusal(f"its loader refuses the tensors: {reason}"))
        return survey._replace(refusal=Refusal(reason, error.tensor, self._surplus(tensors, error.tensor)))

    def _surplus(self, tensors: Mapping[str, Tensor], refused: str) -> list[str]:
        """Patterns of the outermost modules that the loader refuses, such as a value head, if the rest is enough."""
        patterns = []
        while refused:
            outermost, dot, _ = refused.partition(".")
            patterns.append(f"{outermost}.*" if dot else outermost)
            tensors = {name: tensor for name, tensor in tensors.items() if name.partition(".")[0] != outermost}
            skeleton = self.model.skeleton()
            try:
                trace = trace_loader(self.model.module, skeleton, tensors, self.asleep)
            except LoaderError as error:
                refused = error.tensor
            else:
                return [] if self._unwritten(skeleton, trace)[1] else patterns
        return []
