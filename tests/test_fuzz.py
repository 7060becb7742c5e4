"""A seeded sample of what `make fuzz` does."""

from random import Random

import pytest

from fuzz.mutations import mutate
from fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_only_cask_errors_come_out_of_a_parser(name):
    target, make_seeds = TARGETS[name]
    seeds = make_seeds()
    for number in range(300):
        print(number)  # to be shown with a failure
        random = Random(number)
        data = original = random.choice(seeds)
        while data == original:
            data = mutate(data, random)
        target(data)
