"""Separately launched jobs, on one host and on two."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import affinec
from tests.ports import free_port

ROOT = Path(__file__).parents[2]


def free_address():
    return f"127.0.0.1:{free_port()}"


def two_jobs(address, prefixes):
    with contextlib.ExitStack() as stack:
        jobs = []
        for prefix, first in zip(prefixes, ("0", "2"), strict=True):
            command = [*prefix, sys.executable, "-m", "tests.runtime.job", address, first, "2", "4"]
            jobs.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)))
            stack.callback(jobs[-1].kill)
        return [row for job in jobs for row in json.loads(job.communicate(timeout=200)[0].splitlines()[-1])]


def test_two_launches_join_in_a_group_of_their_own():
    assert two_jobs(free_address(), [[], []]) == [[["shm"], 2, 4]] * 4


def test_auto_shares_memory_within_a_host_and_uses_gloo_between_hosts(two_hosts):
    assert two_jobs("10.77.0.1:29600", two_hosts) == [[["shm", "gloo"], 2, 4]] * 4


def test_a_hosts_name_admits_other_hosts_where_it_resolves_to_loopback(two_hosts, tmp_path):
    prefixes = []
    for prefix, address in zip(two_hosts, ("127.0.1.1", "10.77.0.1"), strict=True):
        hosts = tmp_path / address
        hosts.write_text(f"127.0.0.1 localhost\n{address} trainer-0\n")
        # `ip netns exec` gives the command mounts of its own.
        prefixes.append([*prefix, "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts])
    assert two_jobs("trainer-0:29600", prefixes) == [[["shm", "gloo"], 2, 4]] * 4


def test_connect_says_what_is_wrong():
    with pytest.raises(affinec.AffinecError, match="not an address"):
        affinec.connect("trainer", process=0, size=2)
    with pytest.raises(affinec.AffinecError, match="process must be an integer from 0 to 1"):
        affinec.connect(free_address(), process=2, size=2)
    with pytest.raises(affinec.TransferError, match="process 1, process 2 did not join"):
        affinec.connect(free_address(), process=0, size=3, timeout=0.5)
    with pytest.raises(affinec.TransferError, match="cannot join process 0"):
        affinec.connect(free_address(), process=1, size=2, timeout=0.5)
