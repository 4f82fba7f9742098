"""The library runs inside other people's servers, so it leaves the interpreter's settings alone, even for a while."""

import gc
import os
import sys
import warnings

import numpy as np

import affinec
from affinec.layouts.dsl.statements import Statements
from tests.layouts.dsl.support import spec_of


def settings():
    collector = gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()
    return collector, sys.getrecursionlimit(), list(warnings.filters), dict(os.environ), np.geterr()


def test_compiling_changes_no_setting_of_the_process(monkeypatch):
    before, during, run_file = settings(), [], Statements.run_file
    monkeypatch.setattr(Statements, "run_file", lambda *given: (during.append(settings()), run_file(*given)))
    affinec.compile(affinec.parse(spec_of("w = w")))
    assert during == [before]
    assert settings() == before
