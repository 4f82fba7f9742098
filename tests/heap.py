"""Keeps the objects that imports have made out of the way."""

import gc
from unittest import mock

leaving_frozen = mock.patch("affinec.layouts.dtensor.owners._may_be_frozen", lambda: False)


def set_imports_aside():
    """Freezes all objects so far, none of which may be a test's model.

    affinec looks for the model behind a state dict among all objects of the process. Libraries have half a million, and
    the tests prepare thousands of transfers. So it is also told to leave these frozen.
    """
    gc.collect()
    gc.freeze()
    leaving_frozen.start()
