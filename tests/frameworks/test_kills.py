"""Kills or stops a trainer, a worker or a server at random moments. The servers are mocks, in their own processes."""

import collections
import contextlib
import itertools
import json
import logging
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import torch

import affinec
from tests.frameworks.vllm_server import call
from tests.sync.conftest import SHAPES, soon
from tests.sync.mock_vllm import MockServer, MockWorker

TIMEOUT = 1.5
fork = multiprocessing.get_context("fork")


class WorkerProcess:
    def __init__(self, engine):
        engine.models[0].on_reload = engine.models[0].on_repack = lambda: time.sleep(0.01)
        self._pipe, theirs = fork.Pipe()
        if not (pid := os.fork()):
            worker = MockWorker(engine)
            while True:
                theirs.send_bytes(pickle.dumps(worker.run(*theirs.recv())))  # `send` would share the tensors
        self.pid = pid
        theirs.close()

    def run(self, *arguments):
        try:
            self._pipe.send(arguments)
            return pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            os.killpg(0, signal.SIGKILL)  # an engine dies with its worker


class ServerProcess:
    def __init__(self, workers):
        ours, theirs = fork.Pipe()
        self.process = fork.Process(target=self._serve, args=(theirs, workers))
        self.process.start()
        self.url, self.worker_pids = ours.recv()

    @staticmethod
    def _serve(pipe, workers):
        os.setsid()
        server = MockServer(SHAPES, workers, host=WorkerProcess)
        pipe.send((server.url, [each.pid for each in server.workers]))
        signal.pause()

    def end(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()

    def answers(self):
        """Any answer is from the weights of the one version that it reports."""
        try:
            answer = call(self.url, "/generate")
        except OSError:
            return None
        version = int(answer["version"].replace("default", "0"))
        assert answer["values"] == [version], answer
        return version + 1

    def settles(self):
        """With no trainer. Returns whether its weights are whole."""
        began = time.monotonic()
        while not self.answers():
            values = call(self.url, "/values")["values"]
            if len(values) > 1 and time.monotonic() > began + 0.7:
                return False
            assert time.monotonic() < began + TIMEOUT + 20, f"it stays paused with the whole weights {values}"
            time.sleep(0.05)
        return True


def train(urls, first, options):
    """Each weight has the version's number. It goes on through any fault."""
    weights = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
    versions = itertools.count(first)
    while True:
        with (
            contextlib.suppress(affinec.AffinecError),
            affinec.connect_vllm(weights, urls, timeout=TIMEOUT, **options) as sync,
        ):
            for version in versions:
                for tensor in weights.values():
                    tensor.fill_(version)
                sync.start(version=version).wait() if version % 2 else sync.run(version=version)


def trial(rng, servers, first):
    """Returns what was done, and whether each server was whole afterwards."""
    victim, how = rng.choice(["trainer", "trainer", "worker", "server"]), rng.choice([signal.SIGKILL, signal.SIGSTOP])
    options = {"delta": rng.random() < 0.5, "prefetch": rng.random() < 0.5}
    trainer = fork.Process(target=train, args=([server.url for server in servers], first, options))
    trainer.start()
    try:
        if victim != "trainer" or rng.random() < 0.8:  # or it may still be connecting
            soon(lambda: all((server.answers() or 0) > first for server in servers), 60)
        time.sleep(rng.uniform(0, 0.15))
        pid = {"trainer": trainer.pid, "worker": rng.choice(servers[0].worker_pids), "server": servers[0].process.pid}
        os.kill(pid[victim], how)
        if victim != "trainer":
            seen = call(servers[1].url, "/values")["version"]
            soon(lambda: (servers[1].answers() or 0) > int(seen) + 2, 60)  # the other goes on being updated
            trainer.kill()
            if how == signal.SIGSTOP:
                os.kill(pid[victim], signal.SIGCONT)
            else:
                servers[0].end()
                servers[0] = ServerProcess(2)
        return victim, how.name, *options.values(), *(server.settles() for server in servers)
    finally:
        trainer.kill()
        trainer.join()


def trials(seed, count):
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    affinec.prepare_state_dicts({"w": torch.ones(4, 4)}, {"w": torch.ones(4, 4).t()}, delta=True).close()  # the imports
    rng, servers = random.Random(seed), [ServerProcess(2), ServerProcess(1)]
    try:
        return [trial(rng, servers, 10_000 * (number + 1)) for number in range(count)]
    finally:
        for server in servers:
            server.end()


def test_no_server_answers_from_mixed_weights_and_none_with_whole_ones_stays_paused():
    """Most of the time is spent in waiting, so four processes share the hundred trials."""
    command, root = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    lanes = [subprocess.Popen([*command, str(seed)], cwd=root, stdout=subprocess.PIPE) for seed in range(4)]
    outputs = [lane.communicate()[0] for lane in lanes]
    assert [lane.returncode for lane in lanes] == [0] * 4
    done = [each for output in outputs for each in json.loads(output.splitlines()[-1])]
    print(collections.Counter((victim, prefetch, all(whole)) for victim, _, _, prefetch, *whole in done))
    assert len(done) == 100 and len({tuple(each[:2]) for each in done}) == 6
    assert len({tuple(each[2:4]) for each in done}) == 4 and {all(each[4:]) for each in done} == {True, False}


if __name__ == "__main__":
    print(json.dumps(trials(int(sys.argv[1]), 25)))
