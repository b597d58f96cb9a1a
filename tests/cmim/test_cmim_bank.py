import pytest
import torch
import torch.nn.functional as F

from fastbin.objectives.cmim_bank import MemoryBank


def store(bank, indices, labels):
    indices, fresh = torch.tensor(indices), F.normalize(torch.randn(2, len(indices), 8), dim=-1)
    bank.update(indices, torch.tensor(labels), fresh, bank.recall(indices, fresh))
    return fresh


@pytest.mark.parametrize(("size", "count"), [(10, 1), (10, 3), (10, 7), (10, 9)])
def test_draws_are_distinct_and_even(size, count):
    bank = MemoryBank(1, size, 2, 0.5)
    draws = torch.stack([bank.draw(count) for _ in range(2000)])
    assert draws.sort().values.diff().gt(0).all()
    shares = draws.flatten().bincount(minlength=size) / len(draws)
    torch.testing.assert_close(shares, torch.full((size,), count / size), rtol=0, atol=0.04)


def test_negatives_are_capped_at_the_bank():
    assert MemoryBank(1, 10, 2, 0.5).draw(16384) is None


def test_a_row_starts_as_its_image_and_then_moves_by_the_momentum():
    bank = MemoryBank(2, 6, 8, momentum=0.75)
    untouched = bank.embeddings[:, [0, 2, 3, 5]].clone()
    first = store(bank, [4, 1], [7, 9])
    torch.testing.assert_close(bank.embeddings[:, [4, 1]], first)
    second = store(bank, [4, 1], [7, 9])
    torch.testing.assert_close(bank.embeddings[:, [4, 1]], F.normalize(3 * first + second, dim=-1))
    assert torch.equal(bank.embeddings[:, [0, 2, 3, 5]], untouched)
    assert bank.labels.tolist() == [-1, 9, -1, -1, 7, -1]


def test_a_capped_bank_never_mixes_two_images():
    bank = MemoryBank(2, 4, 8, 0.5)
    store(bank, [1], [0])
    fresh = store(bank, [5, 2, 9], [1, 2, 3])  # 1, 5 and 9 share a slot
    torch.testing.assert_close(bank.embeddings[:, [1, 2]], fresh[:, [2, 1]])
    assert (bank.owners.tolist(), bank.labels.tolist()) == ([-1, 9, 2, -1], [-1, 3, 2, -1])
    stand_in = torch.ones(2, 1, 8)
    assert torch.equal(bank.recall(torch.tensor([5]), stand_in), stand_in)
