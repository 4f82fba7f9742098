"""The real client, against a Hub of the test's own on the loopback."""

import socket

import huggingface_hub
import pytest

from affinec.formats import hub


@pytest.mark.timeout(20)
def test_a_hub_that_never_answers_gives_way_to_an_earlier_download(tmp_path, monkeypatch):
    cached = tmp_path / "models--owner--name"
    (snapshot := cached / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(snapshot.name)
    monkeypatch.setattr(hub, "_TIMEOUT", 0.2)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = huggingface_hub.HfApi(f"http://127.0.0.1:{silent.getsockname()[1]}", token=False)
        monkeypatch.setattr(huggingface_hub, "model_info", client.model_info)
        assert hub.fetch("hf://owner/name") == snapshot
        silent.settimeout(0)
        silent.accept()[0].close()  # it was asked
