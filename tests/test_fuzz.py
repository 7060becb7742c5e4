"""A seeded sample of what `make fuzz` does."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzz.mutations import mutate
from fuzz.targets import TARGETS


@functools.cache
def seeds_of(name):
    return TARGETS[name][1]()


@pytest.mark.parametrize("name", TARGETS)
@settings(max_examples=300)
@given(random=st.randoms(use_true_random=True))
def test_only_cask_errors_come_out_of_a_parser(name, random):
    data = original = random.choice(seeds_of(name))
    while data == original:
        data = mutate(data, random)
    TARGETS[name][0](data)
