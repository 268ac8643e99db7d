"""Length buckets."""

import numpy as np
import pytest

from gatework.data.buckets import Buckets


@pytest.mark.parametrize("seed", range(5))
def test_each_epoch_deals_every_example_once_in_few_shapes(seed):
    lengths = np.random.default_rng(seed).lognormal(3, 0.8, 500).astype(int)
    buckets, index, epochs, padded = Buckets(lengths, 5, 16, seed), 0, [[], []], {}
    for dealt in epochs:
        while len(dealt) < len(lengths):
            examples, width = buckets.batch(index)
            assert 0 < len(examples) <= 16
            assert lengths[examples].max() <= width
            padded |= dict.fromkeys(examples, width)
            dealt += examples.tolist()
            index += 1
        assert sorted(dealt) == list(range(500))
    assert epochs[0] != epochs[1]
    assert len(set(padded.values())) == 5
    assert sum(padded.values()) < 1.7 * lengths.sum()
    again = Buckets(lengths, 5, 16, seed).batch(index - 1)[0]  # As a resumed run asks for it.
    assert again.tolist() == epochs[1][-len(again) :]
