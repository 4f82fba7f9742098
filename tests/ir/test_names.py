"""Names that are kept as integers, beside a plain list of them."""

import fnmatch
import random

import numpy as np

from affinec.ir.names import Names

PARTS = ["a", "ab", "a1", "1a", "0", "1", "2", "12", "21", "01", "", "%d", "9000", "600000", "1" * 13]
PATTERN_PARTS = [*PARTS[:9], "*", "*", "*", "1*", "*1", "a*", "*1*", "?", "[12]", "[!1]*", "*a"]


def test_random_names_are_found_and_matched():
    matched = 0
    for seed in range(12):
        rng, names, plain = random.Random(seed), Names(), []
        for _ in range(6):
            more = (".".join(rng.choices(PARTS, k=rng.randint(1, 4))) for _ in range(rng.choice([3, 200])))
            for name in [name for name in dict.fromkeys(more) if name not in plain]:
                names.codes.append(names.code_of(name, adding=True))
                plain.append(name)
            asked = [".".join(rng.choices(PARTS, k=rng.randint(1, 3))) for _ in range(rng.choice([5, 100]))]
            rows = [plain.index(name) if name in plain else -1 for name in asked]
            assert list(map(names.row_of, asked)) == rows
            assert names.rows_of(np.array([names.code_of(name, adding=False) for name in asked])).tolist() == rows
            for pattern in (
                ".".join(rng.choices(PATTERN_PARTS, k=rng.randint(1, 3))) for _ in range(rng.choice([0, 8]))
            ):
                expected = [row for row, name in enumerate(plain) if fnmatch.fnmatchcase(name, pattern)]
                assert names.matching(pattern).tolist() == expected, pattern
                matched += len(expected)
        assert names.texts(np.arange(len(plain))) == plain
    assert matched > 1000
