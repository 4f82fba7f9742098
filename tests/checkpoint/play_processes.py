"""Runs `convert` on 3 processes with torchrun's variables, but with no launcher to stop the rest when one fails.

Usage: INPUT SPEC FOLDER BEHAVIOUR... For each behaviour of process 1 the output is FOLDER/BEHAVIOUR/out, and each
process leaves what it printed and its exit status in FOLDER/BEHAVIOUR.RANK.
"""

import errno
import os
import signal
import sys
import traceback
from pathlib import Path

import torch.distributed  # noqa: F401  so that the children share the import

from affinec.checkpoint.execute import system
from affinec.checkpoint.execute.writer import FileWriter
from affinec.cli import main
from tests.ports import free_port

PROCESSES = 3


def full(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def play(arguments, behaviour):
    reserve = FileWriter.reserve
    FileWriter.reserve = lambda self, width: print("writes", self._name.name) or reserve(self, width)
    if behaviour == "full":
        system.reserve = full
    elif behaviour == "killed":
        system.reserve = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    elif behaviour == "other-dtype":
        arguments += ["--dtype", "f16"]
    elif behaviour == "other-output":
        arguments[2] += "2"
    elif behaviour == "no-input":
        arguments[1] += "2"
    try:
        main(arguments)
    except SystemExit as stop:
        print("exit", stop.code)
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()


if __name__ == "__main__":
    source, spec, folder, *behaviours = sys.argv[1:]
    for name in ("affinec.checkpoint.convert", "affinec.checkpoint.decide.layouts", "affinec.engines.host.engine"):
        __import__(name)
    for behaviour in behaviours:
        Path(folder, behaviour).mkdir(parents=True)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=str(PROCESSES))
        for rank in range(PROCESSES):
            if not os.fork():
                signal.alarm(100)
                os.environ["RANK"] = str(rank)
                sys.stdout = sys.stderr = Path(folder, f"{behaviour}.{rank}").open("w")  # noqa: SIM115
                play(["convert", source, f"{folder}/{behaviour}/out", "--spec", spec], behaviour if rank == 1 else "")
                os._exit(0)
        for _ in range(PROCESSES):
            os.wait()
