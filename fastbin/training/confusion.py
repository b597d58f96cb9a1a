"""Which classes a classifier takes for which."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

NO_ANSWER = -1


@dataclass
class Confusion:
    """Counts of (true, predicted) pairs of indices into `classes`. A pair that never occurs takes no memory."""

    classes: Sequence[str] = ()
    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)

    def add(self, logits: Tensor, labels: Tensor) -> None:
        """Count a batch: logits (N, classes) and labels (N,). Logits with a NaN are wrong, and predict no class."""
        predicted = logits.argmax(1).where(~logits.isnan().any(1), NO_ANSWER)
        self.pairs.update(zip(labels.tolist(), predicted.tolist(), strict=True))

    def per_class(self) -> dict[str, dict[str, Any]]:
        """For each class that has images: "top1" in percent, and "samples"."""
        samples: Counter[int] = Counter()
        for (true, _), count in self.pairs.items():
            samples[true] += count
        return {
            self.classes[label]: {"top1": 100 * self.pairs[label, label] / count, "samples": count}
            for label, count in sorted(samples.items())
        }

    def involved(self) -> list[int]:
        """The classes that have images or were predicted."""
        return sorted({label for pair in self.pairs for label in pair} - {NO_ANSWER})

    def matrix(self) -> tuple[list[str], np.ndarray]:
        """The names of the `involved` classes, and their counts: a row for each true class, a column for each guess."""
        places = {label: place for place, label in enumerate(self.involved())}
        counts = np.zeros((len(places), len(places)), np.int64)
        for (true, predicted), count in self.pairs.items():
            if predicted != NO_ANSWER:
                counts[places[true], places[predicted]] = count
        return [self.classes[label] for label in places], counts

    def mistakes(self, most: int) -> list[tuple[str, str, int]]:
        """The commonest wrong pairs: true class, predicted class and count."""
        wrong = Counter({pair: count for pair, count in self.pairs.items() if pair[1] not in (pair[0], NO_ANSWER)})
        return [(self.classes[true], self.classes[taken], count) for (true, taken), count in wrong.most_common(most)]
