"""The loss scale and its schedule."""

_INITIAL_SCALE = 2.0**16
_STEPS_BEFORE_GROWTH = 2000


class LossScaler:
    """A dynamic scale halves at each overflow, and doubles after 2000 backward passes without one."""

    def __init__(self, loss_scale: float | str, smallest: float | None, largest: float) -> None:
        self.dynamic = loss_scale == "dynamic"
        # Without a floor, a run of NaN losses would halve it to 0.
        self.smallest, self.largest = smallest or 2.0**-126, largest
        self.scale = max(self.smallest, min(largest, _INITIAL_SCALE)) if self.dynamic else float(loss_scale)
        self.unskipped = 0

    def update(self, overflowed: bool) -> None:
        self.unskipped = 0 if overflowed else self.unskipped + 1
        if overflowed:
            self.scale = max(self.smallest, self.scale / 2)
        elif self.dynamic and self.unskipped >= _STEPS_BEFORE_GROWTH:
            self.scale, self.unskipped = min(self.largest, self.scale * 2), 0
