"""Public architectures come back as modules that do what the originals do."""

import pytest

from tests.cases.zoo import ZOO
from tests.support.as_module import check_all


@pytest.mark.parametrize("name", ZOO)
def test_sizes_modes_hooks_replacement_and_casts(name):
    check_all(*ZOO[name]())
