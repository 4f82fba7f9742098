"""The real TRL, with a real vLLM."""

from types import SimpleNamespace

import pytest
import trl
from trl.generation.vllm_generation import VLLMGeneration

import affinec
from tests.frameworks import trl_runs
from tests.frameworks.vllm_server import RealServer
from tests.launch import launch


@pytest.mark.timeout(900)
def test_vllm_samples_what_the_trainers_compute(tmp_path):
    folder = trl_runs.save_model(tmp_path / "model")
    with RealServer(folder, tmp_path / "log", "--dtype=float32", "--logprobs-mode=processed_logprobs") as server:
        results = launch(trl_runs.in_both_modes, 2, folder, server.url)  # TRL waits for the server
    print(results[0])
    for filled_in_fp8, by_mode in results:
        assert filled_in_fp8
        assert max(by_mode["server"].pop("one sync")) > 0.1, "with no further sync, the measure shows it"
        for mode, cases in by_mode.items():
            for case, gaps in cases.items():
                assert (case == "RLOO" or len(gaps) == trl_runs.STEPS) and max(gaps) < 1e-4, (mode, case, gaps)


def with_an_argument(self, force):
    raise NotImplementedError


def with_no_engine(self):
    raise NotImplementedError


def with_more_to_do(self):
    self.llm.wake_up(self.empty_cache)
    self._draft_is_stale = False


@pytest.mark.parametrize(
    ("method", "changed", "words"),
    [
        ("sync_weights", None, "sync_weights` is gone"),
        ("sync_weights", with_an_argument, "sync_weights` now takes `force`"),
        ("sync_weights", with_more_to_do, "sync_weights` now sets `_draft_is_stale`"),
        ("_init_vllm", with_no_engine, "_init_vllm` no longer uses `llm`"),
    ],
)
def test_a_trl_that_has_changed_is_refused_by_name_and_left_alone(monkeypatch, method, changed, words):
    monkeypatch.setattr(VLLMGeneration, method, changed)
    before = dict(vars(VLLMGeneration))
    with pytest.raises(affinec.AffinecError, match=f"cannot patch TRL {trl.__version__}: `VLLMGeneration.{words}"):
        affinec.patch_trl()
    assert dict(vars(VLLMGeneration)) == before


def test_a_wrong_keyword_is_refused_at_once():
    with pytest.raises(affinec.AffinecError, match="no keyword `detla`"):
        affinec.patch_trl(detla=True)


def test_fsdp1_is_refused_before_any_engine_is_made(monkeypatch):
    for method in ("_init_vllm", "sync_weights"):
        monkeypatch.setattr(VLLMGeneration, method, getattr(VLLMGeneration, method))  # to undo the patch afterwards
    affinec.patch_trl()
    state = SimpleNamespace(fsdp_plugin=SimpleNamespace(fsdp_version=1))
    with pytest.raises(affinec.AffinecError, match="cannot sync from FSDP1"):
        VLLMGeneration._init_vllm(SimpleNamespace(accelerator=SimpleNamespace(state=state)))
