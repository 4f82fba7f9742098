"""The process that servers are forked from. It imports all that they need, and applies no plug-in itself."""

from tests.sglang import without_gpu  # noqa: F401

# isort: split
import gc
import multiprocessing
import os
import signal
import threading
import traceback

import sglang.srt.entrypoints.http_server
import sglang.srt.models.registry  # noqa: F401
from sglang import launch_server

import affinec.sync.sync
import affinec.sync.worker  # noqa: F401
import tests.frameworks.following  # noqa: F401 (for trainers, which are forks of it too)

gc.freeze()  # SGLang collects garbage several times as it starts


def _end_with_workers():
    os.killpg(0, signal.SIGKILL)


def _follow_parent():
    multiprocessing.parent_process().join()
    _end_with_workers()


def serve(settings, log, has_plugin, patches):
    os.setsid()  # so that its workers can be ended with it
    threading.Thread(target=_follow_parent, daemon=True).start()
    with open(log, "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.environ["AFFINEC_SGLANG"] = "1" if has_plugin else ""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    for patch in patches:
        patch()
    launch_server.load_plugins()
    options = {f"--{name.replace('_', '-')}": value for name, value in settings.items() if value is not None}
    words = [option if value is True else f"{option}={value}" for option, value in options.items()]
    try:
        launch_server.run_server(launch_server.prepare_server_args(words))
    except BaseException:
        traceback.print_exc()
    _end_with_workers()
