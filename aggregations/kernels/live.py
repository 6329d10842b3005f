"""The per-tick work that only a live stream needs: its clock, and the trigger for `update_every`."""

import numpy as np
from numba import int64
from numpy.typing import NDArray

from aggregations.kernels import kernel
from aggregations.layout import EARLIEST, LATEST, TIME_LIMIT_NS, Codes, Ints, Records, reads, writes

# `confirmed_ns` is the latest time that two ticks in a row, with different times, have both reached.
CLOCK = np.dtype([("clock_ns", "i8"), ("confirmed_ns", "i8"), ("last_tick_ns", "i8")], align=True)

_TRUSTED_LEAP_NS = 3_600 * 10**9
_WALL_SKEW_NS = 60 * 10**9
# A feed read in the wrong zone can be up to 26 hours ahead of the wall, and its bars should still close.
_WRONG_ZONE_NS = 26 * 3_600 * 10**9


@kernel(reads("i8"), int64, int64, writes(CLOCK))
def follow_ticks(times: Ints, unit_ns: int, now_ns: int, clock_record: Records) -> None:
    """Moves the clock to the latest believable tick, but not past `now_ns` (LATEST if there is no wall clock).

    One tick is believed if it is near the wall clock, or at most an hour past the clock and not ahead of the wall.
    Any other leap waits for the next tick to confirm it.
    """
    state, time_limit = clock_record[0], TIME_LIMIT_NS // unit_ns
    clock_ns, confirmed_ns, last_ns = state.clock_ns, state.confirmed_ns, state.last_tick_ns
    wall_ns = min(now_ns, LATEST - _WRONG_ZONE_NS)
    for time in times:
        time_ns = time * unit_ns
        if not -time_limit <= time <= time_limit or time_ns == last_ns or time_ns > wall_ns + _WRONG_ZONE_NS:
            continue
        confirmed_ns = max(confirmed_ns, min(time_ns, last_ns, wall_ns))
        clock_ns, last_ns = max(clock_ns, confirmed_ns), time_ns
        is_near_clock = clock_ns != EARLIEST and time_ns <= clock_ns + _TRUSTED_LEAP_NS
        if time_ns <= wall_ns + _WALL_SKEW_NS and (is_near_clock or time_ns >= wall_ns - _WALL_SKEW_NS):
            clock_ns = max(clock_ns, min(time_ns, wall_ns))
    state.clock_ns, state.confirmed_ns, state.last_tick_ns = clock_ns, confirmed_ns, last_ns


@kernel(reads("i4"), reads("i8"), int64, int64, writes("i8"), writes("i8"), writes("?"))
def find_triggers(
    symbols: Codes, times: Ints, unit_ns: int, every_ns: int, slices: Ints, triggers: Ints, is_held: NDArray[np.bool_]
) -> None:
    """Finds each symbol's last tick that is in a later slice than its tick before, and holds back the ticks from there.

    `slices` has each symbol's latest slice. `triggers` starts as LATEST, and gets that tick's position.
    """
    time_limit = TIME_LIMIT_NS // unit_ns
    for at in range(len(symbols)):
        if -time_limit <= times[at] <= time_limit:
            current = times[at] * unit_ns // every_ns
            if current > slices[symbols[at]]:
                triggers[symbols[at]] = at
            slices[symbols[at]] = current
    for at in range(len(symbols)):
        is_held[at] = at >= triggers[symbols[at]]
