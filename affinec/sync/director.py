"""What the first trainer does in each call of a sync, and what it then tells the others."""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

from affinec.cluster.faults import as_fault
from affinec.cluster.threads import in_thread
from affinec.errors import AffinecError, TransferError
from affinec.sync.fleet import Fleet
from affinec.sync.server import Server
from affinec.sync.stats import PhaseClock, log_update
from affinec.sync.update import Update, prepare_groups


def _number_in(version: str) -> int:
    number = re.fullmatch(r"(\d{1,18})\+?", version, re.ASCII)
    return int(number[1]) if number else 0


class Director:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self._count = 0  # of the runs. It jumps to any higher version that a server has or gets
        self._last_version: str | None = None
        self._told: set[str] = set()  # the notes that the user has been warned of
        self._program_for: list[list[list[str]]] = []  # the needs of the servers whose program the trainers have
        # Of the call under way
        self._clock = PhaseClock()
        self._lost: dict[str, str] = {}  # with the cause
        self._devices = ""  # of the trainers' buffers
        self._options: list[Any] = []  # of each trainer's run

    def report(self, method: str, arguments: Sequence[Any], notes: list[Any]) -> dict[str, Any]:
        """Calls a method. `notes` has each trainer's devices, and the options of its run."""
        self._clock, self._lost, result, fault = PhaseClock(), {}, None, None
        self._devices, self._options = json.dumps([devices for devices, _ in notes]), [options for _, options in notes]
        try:
            result = getattr(self, method)(*arguments)
        except Exception as error:
            fault = as_fault(error)
        warnings = [note for note in dict.fromkeys(self.fleet.notes) if note not in self._told]
        self._told.update(warnings)
        warnings += [f"dropped the server {name}: {cause}" for name, cause in self._lost.items()]
        news = {"servers": list(self.fleet.servers), "lost": list(self._lost), "warnings": warnings}
        return {"result": result, "fault": fault, "program": self._new_program(), **news}

    def _new_program(self) -> str | None:
        needs = [server.needs for server in self.fleet.servers.values()]
        if not needs or needs == self._program_for:
            return None
        self._program_for = needs
        return self._overall_program()

    def _overall_program(self) -> str:
        (program,), _ = self.fleet.groups.delivery(list(self.fleet.servers.values()), "prefetch")
        return program

    def add(self, names: Sequence[str], urls: Sequence[bool], hosts: Sequence[str], version: str | None) -> None:
        added = self.fleet.add(names, urls, hosts, self._clock)
        try:
            self._overall_program()  # which may be past a limit
            if self._last_version is None:
                joined = [server for server in self.fleet.servers.values() if server.is_joined]
                prepare_groups(self.fleet, joined, self._devices, self._clock)
            elif not added[0].described[0]["asleep"]:
                update = self._update(added, version or f"{self._last_version.removesuffix('+')}+", {})
                if error := update.fault or next(iter(update.lost.values()), None):
                    raise error
                self._count = max(self._count, _number_in(version or ""))
        except BaseException:
            for server in added:
                self.fleet.remove(server)
            raise
        for server in added:
            self._count = max(self._count, _number_in(server.described[0]["version"]))

    def remove(self, name: str) -> None:
        if name in self.fleet.servers:
            self.fleet.remove(self.fleet.servers[name])

    def versions(self) -> dict[str, str | None]:
        def version_of(server: Server) -> str | None:
            with contextlib.suppress(AffinecError):
                return server.status()["version"]
            return None

        futures = {name: in_thread(partial(version_of, each), "version") for name, each in self.fleet.servers.items()}
        return {name: future.result() for name, future in futures.items()}

    def run(self, names: Sequence[str], version: str | None) -> dict[str, Any]:
        version = str(self._count + 1) if version is None else version
        options = {name: any(each.get(name) for each in self._options) for name in ("verify", "full")}
        update = self._update([self.fleet.servers[name] for name in names], version, options)
        self._lost = {name: getattr(error, "message", "") for name, error in update.lost.items()}
        if update.updated:
            self._count, self._last_version = max(self._count + 1, _number_in(version)), version
        if update.fault:
            raise update.fault
        if not update.updated:
            causes = "".join(f"\n{cause}" for cause in self._lost.values())
            left = "no server is left" if not self.fleet.servers else "none of these servers is left"
            cure = next((help for error in update.lost.values() if (help := getattr(error, "help", ""))), "start one")
            raise TransferError(f"{left}{causes}", help=f"{cure}. Then pass it to `add`")
        servers = {name: astuple(update.updated[name]) for name in names if name in update.updated}
        return {"version": version, "servers": servers, "phases": self._clock.phases}

    def _update(self, servers: Sequence[Server], version: str, options: dict[str, Any]) -> Update:
        update = Update(self.fleet, version, self._devices, options, self._clock)
        update.run(servers)
        if update.updated:
            log_update(version, update.updated)
        return update
