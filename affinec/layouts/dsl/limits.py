"""The stated limits of the language, and the meter that bounds the work of evaluating a spec."""

from dataclasses import dataclass

from affinec.errors import LimitError

MAX_TOKENS = 10_000_000
MAX_DEPTH = 200
MAX_IMPORT_DEPTH = 32
MAX_INTEGER_BITS = 256
MAX_LIST = 1 << 22
MAX_NAME = 4096
MAX_AXES = 32
MAX_TENSORS = 1 << 20
MAX_BUFFERS = 1 << 22
MAX_PIECES = 1 << 21
MAX_STEPS = 150_000_000

_CHECK_EVERY = 2_000_000
_FORECAST_LIMIT = 3 * MAX_STEPS  # a forecast is rough, so it must be well past the limit to stop a loop


def check_list(length: int) -> None:
    if length > MAX_LIST:
        raise LimitError(f"a list of {length:,} items is over the limit of {MAX_LIST:,}")


def check_pieces(count: int) -> None:
    if count > MAX_PIECES:
        raise LimitError(
            f"this view needs more than {MAX_PIECES:,} pieces, which is the limit",
            help="a slice with a step is one piece, however many rows it takes",
        )


@dataclass(slots=True)
class LoopProgress:
    """How far a running loop has come."""

    length: int
    steps_before: int
    done: int = 0


class StepMeter:
    """Counts steps. One step is about the work of evaluating one name or operator."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.steps = 0
        self.loops: list[LoopProgress] = []
        self._next_check = min(_CHECK_EVERY, MAX_STEPS)

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > self._next_check:
            if self.steps > MAX_STEPS or self._forecast() > _FORECAST_LIMIT:
                raise LimitError(
                    f"evaluating this spec takes more than {MAX_STEPS:,} steps, which is the limit",
                    help="look for a loop that is longer than you meant",
                )
            self._next_check = min(self.steps + _CHECK_EVERY, MAX_STEPS)

    def _forecast(self) -> float:
        """The steps that the running loops will take at their pace so far, once there is a pace to go by."""
        spent = self.steps - self.loops[0].steps_before if self.loops else 0
        if spent < _CHECK_EVERY or sum(loop.done for loop in self.loops) < 2:
            return 0
        done, whole = 0, 1
        for loop in self.loops:
            done, whole = done * loop.length + loop.done, whole * loop.length
        return spent * whole // (done + 1)
