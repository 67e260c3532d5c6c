"""Runs each simulated scenario on seeds that the code was never tuned on, and shows the worst."""

import argparse
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import groupby

from tests.overload.scenarios import SCENARIOS
from tests.overload.simulation import PLACES


def figure_of(number, seed):
    return SCENARIOS[number].figure(seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=1000)
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.seeds)

    print(f"| worst (median) of {args.seeds} seeds | {' | '.join(PLACES)} |")
    print("| --- " * (1 + len(PLACES)) + "|")
    with ProcessPoolExecutor() as pool:
        for name, scenarios in groupby(SCENARIOS, key=lambda each: each.name):
            cells = dict.fromkeys(PLACES, "")
            for scenario in scenarios:
                figures = list(pool.map(partial(figure_of, SCENARIOS.index(scenario)), seeds))
                cells[scenario.where] = f"{min(figures):.1%} ({statistics.median(figures):.0%})"
            print(f"| {name} | {' | '.join(cells.values())} |", flush=True)


if __name__ == "__main__":
    main()
