"""Which links each transport may take, and whom it blames for the others."""

import numpy as np
import pytest

from affinec.runtime.transports.base import Processes
from affinec.runtime.transports.choice import TransportChoice


def chain(gpus, hosts=(0, 0, 0, 0), lacks=(), nccl="2.29.7"):
    """Each of four processes sends to the next. The last lacks some transports, or has another NCCL."""
    gpus = np.array(gpus)
    summary = {"lacks": [[], [], [], lacks], "devices": ["cpu" if gpu < 0 else f"cuda:{gpu}" for gpu in gpus]}
    summary["nccl"] = [*["2.29.7"] * 3, nccl]
    return TransportChoice(
        np.arange(3), np.arange(1, 4), Processes(np.array(hosts), gpus, gpus < 0, np.ones(4)), summary
    )


@pytest.mark.parametrize(
    ("name", "choice", "links", "culprits", "words"),
    [
        ("nccl", chain([0, 1, 2, 3], lacks=["nccl"]), [0, 0, 0], (3,), "not installed for process 3"),
        ("nccl", chain([0, 1, 2, 2]), [0, 0, 0], (2, 3), "process 3 has its buffers on cuda:2"),
        ("nccl", chain([0, 1, 2, -1]), [0, 0, 0], (3,), "a GPU of its own"),
        ("nccl", chain([0, 1, 2, 3], nccl="2.30.7"), [0, 0, 0], (3,), "process 0 has 2.29.7 and process 3 has 2.30.7"),
        ("nixl", chain([-1] * 4, lacks=["nixl"]), [1, 1, 0], (3,), "pip install 'affinec[nixl]'"),
        ("ipc", chain([-1, 0, 0, 1]), [0, 1, 1], (0,), "process 0 has its buffers on cpu"),
        ("ipc", chain([0, 0, 1, 1], hosts=[0, 0, 1, 1]), [1, 0, 1], (1, 2), "one Linux host"),
        ("shm", chain([-1, -1, -1, 0]), [1, 1, 0], (3,), "all buffers on the CPU"),
    ],
)
def test_a_transport_takes_what_it_can_and_names_who_is_in_its_way(name, choice, links, culprits, words):
    error = choice.why_not_all(name)
    assert choice.links_for(name).tolist() == links
    assert error.processes == culprits and words in str(error)
