import numpy as np
import torch
from sklearn.neighbors import KNeighborsClassifier

from fastbin.tasks import knn


def test_scores_equal_scikit_learns_in_any_chunking(monkeypatch):
    bank, labels, queries = torch.randn(60, 8) * torch.rand(60, 1), torch.arange(60) % 4, torch.randn(11, 8)
    theirs = KNeighborsClassifier(7, metric="cosine", weights=lambda distance: np.exp(-distance / 0.1))
    expected = theirs.fit(bank, labels).predict_proba(queries)
    monkeypatch.setattr(knn, "SIMILARITIES_AT_ONCE", 200)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        scores = knn.knn_scores(queries, bank, labels, classes=4, k=7)
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def test_a_bank_smaller_than_k_is_used_whole():
    assert knn.knn_scores(torch.eye(3), torch.eye(3), torch.tensor([2, 0, 1]), 3).argmax(1).tolist() == [
        2,
        0,
        1,
    ]
