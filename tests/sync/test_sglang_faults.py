"""What a real SGLang does not do on demand. tests/sglang has the tests against one."""

import asyncio
import contextlib
import json
import pkgutil
import sys
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest

from affinec.errors import TransferError
from affinec.integrations import sglang as plugin
from affinec.integrations.sglang.connect import SglangOverHttp
from affinec.integrations.sglang.scheduler import ManagerScheduler
from affinec.sync.clients import HttpRoutes
from affinec.sync.protocol import request


@pytest.mark.parametrize("missing", ["", "_initialize_model", "pause_generation"])
def test_the_plugin_takes_all_its_hooks_or_none(monkeypatch, missing):
    def resolve(target):
        if target.rpartition(".")[2] == missing:
            raise AttributeError(missing)

    monkeypatch.setenv(plugin.SWITCH, "1")
    monkeypatch.setitem(sys.modules, "sglang.srt.plugins.hook_registry", hooks := MagicMock())
    monkeypatch.setattr(pkgutil, "resolve_name", resolve)
    with pytest.raises(AttributeError) if missing else contextlib.nullcontext():
        plugin.register()
    assert hooks.HookRegistry.register.called == (not missing)


@pytest.mark.parametrize(("status", "message"), [(404, "does not run affinec's plug-in"), (503, "with 503: not now")])
def test_a_gateways_error_is_not_taken_for_a_missing_plugin(monkeypatch, status, message):
    monkeypatch.setattr(
        HttpRoutes, "call", lambda routes, _, route, *__, **___: routes._result(route, status, "not now")
    )
    with pytest.raises(TransferError, match=message):
        SglangOverHttp("http://127.0.0.1", None, 1).check()


def test_weights_are_mixed_if_the_later_stages_give_no_verdict(monkeypatch):
    answer = {"last_update": ["an update", "1"], "fault": None, "sleeping": []}
    manager = MagicMock(
        config_value={"pp_size": 2}.get,
        _subprocess_watchdog=None,
        plugin_weight_update_communicator=AsyncMock(
            return_value=[SimpleNamespace(success=True, message=json.dumps([answer]))]
        ),
        rpc_communicator=AsyncMock(side_effect=RuntimeError("no verdict")),
    )

    async def update():
        supervisor = ManagerScheduler(manager).supervisor
        with pytest.raises(RuntimeError, match="no verdict"):
            await asyncio.to_thread(supervisor.handle, request("update", "a session"))
        return supervisor

    monkeypatch.setitem(sys.modules, "sglang.srt.managers.io_struct", MagicMock())
    assert asyncio.run(update()).is_mixed
