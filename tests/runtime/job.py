"""One separately launched job: python -m tests.runtime.job ADDRESS FIRST COUNT SIZE.

Its COUNT processes have a default group of their own, and join the others at ADDRESS as processes FIRST and up.
"""

import json
import os
import sys

import affinec
from tests.launch import launch


def work(address, first, size):
    import torch  # here, as the job's first process only starts the others
    import torch.distributed as dist

    from tests.support import buffers_at, compiled, counts, halves

    del os.environ["GLOO_SOCKET_IFNAME"]
    process = first + dist.get_rank()
    group = affinec.connect(address, process=process, size=size, timeout=100)
    program, samples = compiled(halves(ranks=size), budget=affinec.StagingBudget(256, 4096))
    source, target, faults = buffers_at(program, samples, process)
    with affinec.prepare(program, source, target, group=group, timeout=100) as transfer:
        assert counts(transfer.run(verify=True)) == counts(program.schedule(process)) and not faults()
        transports = list(transfer.transports)
    own, joined = torch.ones(1), torch.ones(1)
    dist.all_reduce(own)
    dist.all_reduce(joined, group=group)
    return transports, own.item(), joined.item()


if __name__ == "__main__":
    first, count, size = map(int, sys.argv[2:])
    print(json.dumps(launch(work, count, sys.argv[1], first, size)))
