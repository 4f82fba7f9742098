import json
import os
import subprocess
import sys

from tests.frameworks.following import tiny_llama
from tests.sglang.server import LLAMA


def test_an_engine_follows_with_its_loop_idle_or_running_and_behind_a_handle(tmp_path):
    tiny_llama(seed=0, **LLAMA).save_pretrained(tmp_path)
    command = [sys.executable, "-m", "tests.sglang.engine_user", tmp_path]
    environment = os.environ | {"AFFINEC_SGLANG": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-5000:]
    errors = json.loads(done.stdout.splitlines()[-1])
    print("errors before and after:", errors)
    assert len(errors) == 3 and all(before > 0.01 and after < 1e-4 for before, after in errors)
