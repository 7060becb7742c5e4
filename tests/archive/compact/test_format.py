import io

import torch

from tests.frozen import compact_reader
from tests.support.compact import methods_in, table_of, tuned, weights
from tests.support.forging import records_of
from tests.support.small import saved_state


def raw(state):
    return [each.view(torch.uint8).numpy().tobytes() for each in state.values()]


def test_a_reader_written_from_the_docs_decodes_every_method():
    old = weights()
    new = weights() | {"half": tuned(old)["half"], "new": torch.randn(700, 1000)}
    new["large"] = torch.cat([new["large"], torch.randn(3, 1024)])
    new["large"][0] = 1
    new["mask"] = torch.rand(70_002) < 0.1
    data = saved_state(new, base=io.BytesIO(saved_state(old)), compress=True)
    assert methods_in(data) == {"whole", "same", "difference", "changes"}
    blocks = [block for storage in table_of(data)["storages"] for block in storage[3]]
    assert {entry for block in blocks for entry in block[2] if entry < 1} == {0, -1, -2, -3}
    assert list(compact_reader.storages(records_of(data), raw(old)).values()) == raw(new)
