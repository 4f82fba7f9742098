"""Imported once by the server that `launch` forks its processes from. Each would else spend seconds on the same.

It must start no thread, and so runs no operation of torch. Tests that start processes in other ways show that affinec
works without these imports.
"""

import importlib

import affinec
from tests.heap import set_imports_aside
from tests.support import halves

for name in (
    "pytest",
    "affinec.api.loading",
    "affinec.api.save.command",
    "affinec.api.state_dicts",
    "affinec.runtime.transfer",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)
affinec.compile(affinec.parse(halves()))  # which builds the parser
set_imports_aside()
