"""Finds memory for the parameters that a repacking has reshaped, for while they are loaded again.

They borrow that of their module's repacked parameters. What does not fit there takes spare memory.
"""

import torch

from affinec.geometry.columns import ceildiv
from affinec.integrations.sglang.held_values import memory_of
from affinec.integrations.sglang.repacking import RepackedModule, forms_of

_ALIGNMENT = 256


def lenders(module: RepackedModule) -> list[torch.Tensor]:
    """The repacked parameters whose memory is free during a reload."""
    if not (reshaped := module.reshaped()):
        return []
    parameters = module.parameters
    in_use = {memory_of(parameters[name]) for name in forms_of(module.record.built) if name not in reshaped}
    repacked = {memory_of(parameters[name]): parameters[name] for name in module.repacking.forms}
    return [each for memory, each in repacked.items() if memory not in in_use and 0 < each.nbytes == _span(each)]


def spare_bytes(module: RepackedModule) -> int:
    borrowed = _borrowed(module)
    return sum(_span(loaded) for name, loaded in module.reshaped().items() if name not in borrowed)


def reshaped_memory(
    module: RepackedModule, device: torch.device, spare: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Where each reshaped parameter is during a reload. `spare` has the spare memory so far, and gets what it lacks."""
    found, borrowed = {}, _borrowed(module)
    for name, loaded in module.reshaped().items():
        if name not in borrowed and name not in spare:
            spare[name] = torch.empty(_span(loaded), dtype=torch.uint8, device=device)
        memory = borrowed[name] if name in borrowed else spare[name]
        found[name] = memory.view(loaded.dtype).as_strided(loaded.shape, loaded.stride())
    return found


def _borrowed(module: RepackedModule) -> dict[str, torch.Tensor]:
    """The bytes for those that fit. The largest chooses first, and takes the least memory that will do."""
    free = [torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()) for x in lenders(module)]
    found = {}
    for name, loaded in sorted(module.reshaped().items(), key=lambda item: -_span(item[1])):
        size = _span(loaded)
        if fitting := [(len(each), at) for at, each in enumerate(free) if len(each) >= size]:
            memory = free.pop(min(fitting)[1])
            found[name] = memory[:size]
            free.append(memory[ceildiv(size, _ALIGNMENT) * _ALIGNMENT :])
    return found


def _span(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes()
