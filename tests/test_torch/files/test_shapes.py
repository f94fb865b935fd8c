import pickle

import numpy as np
import pytest

from phsic_torch import read_pairs, read_texts
from phsic_torch.io import shapes, write_selected

from .samples import json_lines, parquet, records, spreadsheet


class RowPerTurn(shapes.RecordShape):
    """A shape that the library lacks, and one that needs earlier records."""

    spans_records = True
    before = (None, None)

    @staticmethod
    def find(preview):
        return ["chat", "said"] if preview.names == ["chat", "speaker", "said"] else []

    def pairs(self, record):
        (chat, said), self.before = self.before, (record["chat"], record["said"])
        return [shapes.Example([said, record["said"]])] if chat == record["chat"] else []


NAMES = ("chat", "speaker", "said")
TURNS = [(str(n // 3), "ab"[n % 2], f"turn {n}") for n in range(300)]
FILES = {
    "csv": spreadsheet(TURNS, NAMES),
    "jsonl": json_lines(records(TURNS, NAMES)),
    "parquet": parquet(records(TURNS, NAMES), row_group_size=64),
}


@pytest.mark.parametrize("kind", FILES)
def test_one_entry_adds_a_shape_to_every_format(write, tmp_path, monkeypatch, small_blocks, kind):
    monkeypatch.setattr(shapes, "SHAPES", [*shapes.SHAPES, RowPerTurn])
    expected = [(f"turn {n - 1}", f"turn {n}") for n in range(300) if n % 3]
    path = write(f"a.{kind}", FILES[kind])
    pairs = read_pairs(path)
    assert list(pairs) == expected
    assert list(read_texts(path)) == [y for _, y in expected]
    assert [p for shard in pairs.shards(7) for p in pickle.loads(pickle.dumps(shard))] == expected
    write_selected(pairs, np.arange(200) < 3, [tmp_path / f"kept.{kind}"])
    kept = read_texts(tmp_path / f"kept.{kind}", field="said")
    assert list(kept) == ["turn 1", "turn 2", "turn 4"]
    assert next(iter(read_pairs(path, x="speaker", y="said"))) == ("a", "turn 0")
