"""Which links a transport may take, and why it cannot take the others. Every process comes to the same answer."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from affinec.cluster.control import name_processes
from affinec.errors import TransferError, first_few
from affinec.geometry.columns import Bools, Ints
from affinec.runtime.transports import TRANSPORTS
from affinec.runtime.transports.base import Processes, Transport

_LEAVE_IT = "leave the transport at `auto`"


def transport_class(name: str) -> type[Transport]:
    return getattr(import_module(f"affinec.runtime.transports.{name}"), TRANSPORTS[name])


class TransportChoice:
    """`summary` has the columns `lacks`, `devices` and `nccl`, by process."""

    def __init__(self, sender: Ints, receiver: Ints, processes: Processes, summary: dict[str, Any]) -> None:
        self._sender, self._receiver, self._processes, self._summary = sender, receiver, processes, summary
        self._members = np.union1d(sender, receiver)
        self._crosses_hosts = processes.host[sender] != processes.host[receiver]

    def _lacking(self, name: str) -> list[int]:
        return [member for member in self._members.tolist() if name in self._summary["lacks"][member]]

    def _unfit(self, name: str) -> list[int]:
        return self._members[~transport_class(name).takes_buffers(self._processes, self._members)].tolist()

    def _of_another_nccl(self) -> list[int]:
        versions, members = self._summary["nccl"], self._members.tolist()
        return [member for member in members if versions[member] != versions[members[0]]]

    def differs_in_version(self, name: str) -> bool:
        """Whether only that is in its way."""
        return name == "nccl" and bool(self._of_another_nccl()) and not self._lacking(name) + self._unfit(name)

    def links_for(self, name: str) -> Bools:
        kind, barred = transport_class(name), self._lacking(name) + self._unfit(name)
        barred += self._of_another_nccl() if name == "nccl" else []
        links = ~np.isin(self._sender, barred) & ~np.isin(self._receiver, barred)
        if kind.one_host:
            links &= ~self._crosses_hosts
        # Beside a transport that is ordered on the stream, the host would not wait for the GPU as the others need.
        return links & links.all() if kind.ordered_on_stream else links

    def why_not_all(self, name: str) -> TransferError:
        """The error for a transport that was asked for, and that cannot take every link."""
        kind, help = transport_class(name), _LEAVE_IT
        culprits: Sequence[int]
        if culprits := self._lacking(name):
            needs, found = kind.library, f"it is not installed for {name_processes(culprits)}"
            help = f"{kind.how_to_install}, or {help}"
        elif culprits := self._unfit(name):
            places = [
                f"process {process} has its buffers on {self._summary['devices'][process]}" for process in culprits
            ]
            needs, found = kind.needs, first_few(places, 4)
        elif self.differs_in_version(name):
            culprits, versions = self._of_another_nccl(), self._summary["nccl"]
            needs = "one version of NCCL"
            found = " and ".join(f"process {each} has {versions[each]}" for each in (self._members[0], culprits[0]))
            help = "install the same release of torch for all, or of its package `nvidia-nccl`"
        else:
            link = int(self._crosses_hosts.argmax())
            culprits = sorted([int(self._sender[link]), int(self._receiver[link])])
            needs = "processes of one user on one Linux host, in one network namespace"
            found = f"process {culprits[0]} and process {culprits[1]} are not"
        return TransferError(f"the transport `{name}` needs {needs}, but {found}", help=help, processes=culprits)
