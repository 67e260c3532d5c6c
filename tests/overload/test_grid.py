"""A seeded sample of the grid of places, sizes and service times."""

import itertools
import random

import pytest

from tests.overload.grid import SERVERS, SERVICE_TIMES, SHAPES, Cell
from tests.overload.scenarios import HEAVY_BAR
from tests.overload.simulation import PLACES

_MOST_PER_SECOND = 2_000  # what the tests have time to simulate


def _sample(loads):
    """Every place, size and service time, each with a tail, load and shape drawn at random."""
    dice = random.Random(1)
    for where, servers, seconds in itertools.product(PLACES, SERVERS, SERVICE_TIMES):
        heavy, load, shape = dice.random() < 0.5, dice.choice(loads), dice.choice(SHAPES)
        cell = Cell(where, servers, seconds, heavy, load, shape)
        if cell.capacity * load <= _MOST_PER_SECOND:
            yield cell


@pytest.mark.parametrize("cell", list(_sample([0.3, 0.7, 0.7])), ids=str)
def test_a_load_that_the_app_copes_with_is_not_refused(cell):
    assert cell.refused_share(requests=3_000) == 0


@pytest.mark.parametrize("cell", list(_sample([1.5, 3, 10])), ids=str)
def test_goodput_stays_near_capacity_under_overload(cell):
    bar = 0.9 if cell.load <= 3 else 0.8
    if cell.heavy:  # on a single server, one long request also makes those behind it late
        bar = HEAVY_BAR if cell.servers > 1 else 0.6
    assert cell.under_overload() >= bar
