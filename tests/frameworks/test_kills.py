"""Kills or stops a trainer, a worker or a server at random moments. The servers are mocks, in their own processes."""

import collections
import contextlib
import copy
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

TIMEOUT, PATIENT_TIMEOUT = 1.5, 20
"""Many trials wait the first out, so it is short. If a healthy server misses it, the trial is repeated."""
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
            assert time.monotonic() < began + PATIENT_TIMEOUT + 20, f"it stays paused with the whole weights {values}"
            time.sleep(0.05)
        return True


def train(urls, first, options, timed_out):
    """Each weight has the version's number. It goes on through any fault, and marks the servers that a wait lost."""
    weights = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
    versions = itertools.count(first)
    while True:
        with contextlib.suppress(affinec.AffinecError), affinec.connect_vllm(weights, urls, **options) as sync:
            for version in versions:
                for tensor in weights.values():
                    tensor.fill_(version)
                began, lost = time.monotonic(), urls
                try:
                    lost = (sync.start(version=version).wait() if version % 2 else sync.run(version=version)).lost
                finally:
                    for url in lost if time.monotonic() > began + options["timeout"] / 2 else ():
                        timed_out[urls.index(url)] = True


def trial(rng, servers, first, timeout):
    """Returns what was done, and whether each server was whole afterwards. Or None, if a healthy one timed out."""
    victim, how = rng.choice(["trainer", "trainer", "worker", "server"]), rng.choice([signal.SIGKILL, signal.SIGSTOP])
    options = {"delta": rng.random() < 0.5, "prefetch": rng.random() < 0.5}
    urls, timed_out, in_time = [server.url for server in servers], fork.RawArray("b", 2), []
    trainer = fork.Process(target=train, args=(urls, first, options | {"timeout": timeout}, timed_out))

    def wait_for_update(number, beyond):
        soon(lambda: timed_out[number] or (servers[number].answers() or 0) > beyond, 60)
        in_time.append(not timed_out[number])

    trainer.start()
    try:
        if victim != "trainer" or rng.random() < 0.8:  # or it may still be connecting
            wait_for_update(0, first)
            wait_for_update(1, first)
        time.sleep(rng.uniform(0, 0.15))
        pid = {"trainer": trainer.pid, "worker": rng.choice(servers[0].worker_pids), "server": servers[0].process.pid}
        os.kill(pid[victim], how)
        if victim != "trainer":
            seen = call(servers[1].url, "/values")["version"].replace("default", "0")
            wait_for_update(1, int(seen) + 2)  # the other goes on being updated
            trainer.kill()
            if how == signal.SIGSTOP:
                os.kill(pid[victim], signal.SIGCONT)
            else:
                servers[0].end()
                servers[0] = ServerProcess(2)
        whole = [server.settles() for server in servers]
        return (victim, how.name, *options.values(), *whole) if all(in_time) else None
    finally:
        trainer.kill()
        trainer.join()


def trial_in_time(rng, servers, first):
    """Also returns whether it took a second attempt."""
    same_draws = copy.copy(rng)
    at_once = trial(rng, servers, first, TIMEOUT)
    done = at_once or trial(same_draws, servers, first + 5_000, PATIENT_TIMEOUT)
    assert done, f"a healthy server was dropped after {PATIENT_TIMEOUT} s"
    return done, not at_once


def trials(seed, count):
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    affinec.prepare_state_dicts({"w": torch.ones(4, 4)}, {"w": torch.ones(4, 4).t()}, delta=True).close()  # the imports
    rng, servers = random.Random(seed), [ServerProcess(2), ServerProcess(1)]
    try:
        return [trial_in_time(rng, servers, 10_000 * (number + 1)) for number in range(count)]
    finally:
        for server in servers:
            server.end()


def test_no_server_answers_from_mixed_weights_and_none_with_whole_ones_stays_paused():
    """Most of the time is spent in waiting, so four processes share the hundred trials."""
    command, root = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    lanes = [subprocess.Popen([*command, str(seed)], cwd=root, stdout=subprocess.PIPE) for seed in range(4)]
    outputs = [lane.communicate()[0] for lane in lanes]
    assert [lane.returncode for lane in lanes] == [0] * 4
    done, repeated = zip(*(each for output in outputs for each in json.loads(output.splitlines()[-1])), strict=True)
    assert sum(repeated) <= 15, "a busy machine does not explain so many losses of a healthy server"
    print(collections.Counter((victim, prefetch, all(whole)) for victim, _, _, prefetch, *whole in done))
    assert len(done) == 100 and len({tuple(each[:2]) for each in done}) == 6
    assert len({tuple(each[2:4]) for each in done}) == 4 and {all(each[4:]) for each in done} == {True, False}


if __name__ == "__main__":
    print(json.dumps(trials(int(sys.argv[1]), 25)))
