"""A line search for the strong Wolfe conditions (Nocedal and Wright, algorithms 3.5 and 3.6)."""

import math
from collections.abc import Callable
from typing import NamedTuple

from mindlayers._dtypes import Array

DECREASE, CURVATURE = 1e-4, 0.9


class Point(NamedTuple):
    """The objective at some distance along a direction."""

    distance: float
    value: float
    slope: float
    gradient: Array


def strong_wolfe(
    probe: Callable[[float], Point], origin: Point, distance: float, budget: int, resolution: float
) -> Point:
    """A point that meets both conditions, or else the lowest that `budget` probes have found.

    That is `origin` if none was lower. A value that is not finite counts as too far.
    """
    low, high = origin, None  # the best point so far, and the other end of a bracket
    for _ in range(budget):
        point, earlier = probe(distance), low
        enough = origin.value + DECREASE * distance * origin.slope
        if not (math.isfinite(point.value + point.slope) and point.value <= min(enough, low.value)):
            high = point
        elif abs(point.slope) <= -CURVATURE * origin.slope:
            return point
        else:
            ahead = 1.0 if high is None else high.distance - low.distance
            low, high = point, low if point.slope * ahead >= 0 else high
        if high is None:
            distance = _cubic_minimum(earlier, low, 2 * distance, 10 * distance)
            continue
        near, far = sorted((low.distance, high.distance))
        if far - near <= resolution:
            break
        margin = (far - near) / 10
        distance = _cubic_minimum(low, high, near + margin, far - margin)
    return low


def _cubic_minimum(a: Point, b: Point, least: float, most: float) -> float:
    """The minimum of the cubic through two points, kept within bounds; else their middle."""
    try:
        bend = a.slope + b.slope - 3 * (a.value - b.value) / (a.distance - b.distance)
        root = math.copysign(math.sqrt(bend * bend - a.slope * b.slope), b.distance - a.distance)
        share = (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        share = math.nan
    best = b.distance - (b.distance - a.distance) * share
    return min(max(best, least), most) if math.isfinite(best) else (least + most) / 2
