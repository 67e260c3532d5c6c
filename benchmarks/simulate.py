"""Runs the overload controller over the whole simulated grid, and lists the cells that fall short.

The tests run a sample of it. This takes several minutes.
"""

import argparse
import itertools
import statistics
from collections import defaultdict

from tests.policies.overload.grid import PLACES, SERVERS, SERVICE_TIMES, SHAPES, Cell


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", type=float, nargs="+", default=[0.3, 0.7, 1.5, 3, 10])
    parser.add_argument("--places", nargs="+", default=PLACES)
    parser.add_argument("--shapes", nargs="+", default=SHAPES)
    parser.add_argument("--most-per-second", type=float, default=float("inf"))
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    figures = defaultdict(list)
    grid = args.places, SERVERS, SERVICE_TIMES, (False, True), args.loads, args.shapes
    for cell in itertools.starmap(Cell, itertools.product(*grid)):
        if cell.capacity * cell.load > args.most_per_second:
            continue
        key = cell.load, cell.where, "heavy" if cell.heavy else "constant"
        if cell.load < 1:
            refused = cell.refused_share(args.seed)
            figures[key].append((refused,))
            if refused > (0.01 if cell.heavy else 0.001):
                print(f"short: {cell} refused {refused:.2%}", flush=True)
        else:
            goodput, p99 = cell.under_overload(args.seed)
            figures[key].append((goodput, p99))
            if goodput < (0.9 if cell.load <= 3 else 0.8):
                print(f"short: {cell} goodput {goodput:.0%}, p99 {p99:.1f}", flush=True)

    for (load, where, tail), rows in sorted(figures.items()):
        first, *rest = zip(*rows, strict=True)
        summary = f"most refused {max(first):.3%}"
        if rest:
            summary = (
                f"goodput least {min(first):.0%} median {statistics.median(first):.0%}; p99 in "
                f"service times median {statistics.median(rest[0]):.1f} most {max(rest[0]):.0f}"
            )
        print(f"{load:4g}x {where:8}{tail:9}{len(rows):3} cells: {summary}")


if __name__ == "__main__":
    main()
