"""Runs `convert --force` onto copies of an old output, and kills run n with SIGKILL at its nth change to the disk.

Usage: INPUT SPEC OLD FOLDER exchange|rename. Run n works in FOLDER/n, and the last run is not killed.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from affinec.checkpoint.execute import system
from affinec.cli import main


def die_at(number):
    calls = itertools.count()

    def counted(function):
        def call(*arguments, **options):
            if next(calls) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    for module, name in [(os, "pwrite"), (os, "rename"), (os, "unlink"), (system, "exchange"), (system, "reserve")]:
        setattr(module, name, counted(getattr(module, name)))


def convert(out):
    try:
        main(["convert", source, str(out), "--spec", spec, "--force"])
    except SystemExit as stop:
        return 0 if stop.code == 0 else 1


if __name__ == "__main__":
    source, spec, old, folder, way = sys.argv[1:]
    os.fsync = lambda descriptor: None
    if way == "rename":
        system.exchange = lambda *_: False
    convert(Path(folder).with_name("warm"))  # so that the children have nothing to import or compile
    for number in itertools.count():
        out = shutil.copytree(old, Path(folder, str(number), "out"))
        if not (child := os.fork()):
            die_at(number)
            os._exit(convert(out))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            sys.exit(status)
