"""When a stage of training has done enough."""

import math
import time
from dataclasses import dataclass, field


@dataclass
class Budget:
    """So many tokens or steps, or so many seconds: whichever is used up first."""

    amount: float = math.inf
    seconds: float = math.inf
    _began: float = field(default=0.0, repr=False)

    def resume(self, spent: float) -> None:
        """Start the clock, with the seconds that stopped runs have used."""
        self._began = time.monotonic() - spent

    @property
    def spent(self) -> float:
        return time.monotonic() - self._began

    def used(self, done: int) -> float:
        """From 0 to 1."""
        return min(1.0, max(done / self.amount, self.spent / self.seconds))
