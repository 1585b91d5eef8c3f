"""Best-first search over a few integer choices, by a cost model."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations
from math import inf

Point = tuple[int, ...]
SAMENESS = 0.03


def ladder(extent: int, most: int, exact: bool, extra: Iterable[int] = ()) -> list[int]:
    """Tile sizes worth trying on a loop: powers of two, and small divisors of its extent."""
    steps = {1 << power for power in range(most.bit_length()) if (1 << power) < 2 * extent}
    steps |= {n for n in (3, 5, 6, 7, 12, 14, extent) if exact and n <= min(most, 16) and extent % n == 0}
    return sorted(steps | {n for n in extra if n <= min(most, extent)})


def ranked(
    ladders: Sequence[Sequence[int]],
    starts: Iterable[Point],
    cost: Callable[[Point], float],
    family: Callable[[Point], Point] = lambda point: point,
) -> Iterator[Point]:
    """Descends from each start to a minimum, then gives every point reachable from those, cheapest first.

    A point counts as dearer for each one of its `family` that was given, so that a short search sees variety.
    """
    known: dict[Point, float] = {}

    def price(point: Point) -> float:
        if point not in known:
            known[point] = cost(point)
        return known[point]

    def steps(point: Point, n: int, up: bool) -> list[int]:
        value = point[n]
        near = [v for v in ladders[n] if (value < v <= 2 * value if up else value > v >= value / 2)]
        return near or ([v for v in ladders[n] if v > value][:1] if up else [v for v in ladders[n] if v < value][-1:])

    def single(point: Point) -> list[Point]:
        return [
            (*point[:n], v, *point[n + 1 :])
            for n in range(len(point))
            for up in (True, False)
            for v in steps(point, n, up)
        ]

    def double(point: Point) -> list[Point]:
        found = []
        for a, b in combinations(range(len(point)), 2):
            for up in (True, False):
                for x, y in zip(
                    steps(point, a, up)[-up or None :], steps(point, b, not up)[-(not up) or None :], strict=False
                ):
                    found.append((*point[:a], x, *point[a + 1 : b], y, *point[b + 1 :]))
                    break
        return found

    for start in starts:
        point = tuple(
            max(v for v in values if v <= max(wanted, values[0])) for values, wanted in zip(ladders, start, strict=True)
        )
        while price(best := min(single(point), key=price, default=point)) < price(point) or (
            price(best := min(double(point), key=price, default=point)) < price(point)
        ):
            point = best
    queue = [(value, 0, point) for point, value in known.items() if value < inf]
    heapq.heapify(queue)
    given: Counter[Point] = Counter()
    while queue:
        _, seen, point = heapq.heappop(queue)
        if (now := given[family(point)]) > seen:
            heapq.heappush(queue, (known[point] * (1 + SAMENESS * now), now, point))
            continue
        yield point
        given[family(point)] += 1
        for other in single(point) + double(point):
            if other not in known and price(other) < inf:
                heapq.heappush(queue, (known[other], 0, other))


def power_below(limit: float) -> int:
    """The greatest power of two up to `limit`, and at least 1."""
    return 1 << max(int(limit), 1).bit_length() - 1
