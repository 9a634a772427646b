import pytest
import torch

from pentagym.models.local import narrow


@pytest.mark.parametrize("convolves", [False, True])
@pytest.mark.parametrize("count", [1, 2, 15, 16, 17, 64, 65])
def test_every_way_gives_the_plain_product(monkeypatch, convolves, count):
    monkeypatch.setattr(narrow, "_CONVOLVES", convolves)
    draw = torch.Generator().manual_seed(count)
    weight, onto = torch.randn(4001, 385, generator=draw), torch.randn(4001, count, generator=draw)
    rows = torch.randn(count, 385, generator=draw)
    expected = (weight.double() @ rows.double().T).float()
    for columns in (rows.T, rows.T.contiguous()):
        torch.testing.assert_close(narrow.product(weight, columns), expected, atol=1e-3, rtol=0)
        added = onto.clone()
        narrow.product(weight, columns, added)
        torch.testing.assert_close(added, onto + expected, atol=1e-3, rtol=0)
