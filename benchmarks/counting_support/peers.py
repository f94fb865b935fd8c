"""Other ways to count pairs and list each word's best five, each from a file to its rows.

This module imports no torch, so running it on a file shows the peak memory of DuckDB alone.
"""

import heapq
import itertools
import math
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

TOP_K, MIN_COUNT = 5, 6
# The rules of the "words" tokenizer, for text in the Latin script.
_WORD = re.compile(r"\w+(?:(?:['-]|(?<=\d)[.,](?=\d))\w+)*")

_SELF_JOIN = f"""
WITH words AS MATERIALIZED (
    SELECT document, unnest(string_split(line, ' ')) AS word
    FROM (SELECT row_number() OVER () AS document, line
          FROM read_csv($path, columns = {{'line': 'VARCHAR'}}, header = false, delim = '\t',
                        quote = ''))
), vocabulary AS MATERIALIZED (
    SELECT word, (row_number() OVER ())::INTEGER AS id FROM (SELECT DISTINCT word FROM words)
), cells AS MATERIALIZED (
    SELECT document::INTEGER AS document, id, count(*)::INTEGER AS n
    FROM words JOIN vocabulary USING (word) GROUP BY ALL
), margins AS MATERIALIZED (
    SELECT id, sum(n * (size - 1))::DOUBLE AS total
    FROM cells JOIN (SELECT document, sum(n) AS size FROM cells GROUP BY ALL) USING (document)
    GROUP BY ALL
), half AS MATERIALIZED (
    SELECT a.id AS x, b.id AS y, sum(a.n * (b.n - (a.id = b.id)::INTEGER))::BIGINT AS n
    FROM cells a JOIN cells b ON a.document = b.document AND a.id <= b.id
    GROUP BY ALL HAVING sum(a.n * (b.n - (a.id = b.id)::INTEGER)) >= {MIN_COUNT}
), best AS (
    SELECT x, y, n, n / total AS ratio
    FROM (SELECT * FROM half UNION ALL SELECT y, x, n FROM half WHERE x < y) JOIN margins ON y = id
    QUALIFY row_number() OVER (PARTITION BY x ORDER BY ratio DESC) <= {TOP_K}
)
SELECT a.word, b.word, log2(ratio * (SELECT sum(total) FROM margins) / total), n
FROM best JOIN margins ON x = margins.id JOIN vocabulary a ON x = a.id JOIN vocabulary b ON y = b.id
"""


def duckdb_lists(path):
    """An exact self-join of per-document word counts, on integer ids, unordered pairs once."""
    import duckdb

    with duckdb.connect() as connection:
        connection.execute("SET enable_progress_bar = false")
        return connection.execute(_SELF_JOIN, {"path": str(path)}).fetchall()


def token_lists(path, tokenizer):
    split = {"words": _WORD.findall, "whitespace": str.split}[tokenizer]
    with Path(path).open(encoding="utf-8") as lines:
        for line in lines:
            yield split(line.replace("’", "'"))


def window_pairs(documents, window):
    return itertools.chain.from_iterable(
        zip(tokens, tokens[step:], strict=False)
        for tokens in documents
        for step in range(1, window + 1)
    )


def lists_from(items):
    """Rows of (x, y, pmi, count) from ((x, y), count), in one pass."""
    left, right, frequent = defaultdict(int), defaultdict(int), defaultdict(list)
    for (x, y), count in items:
        left[x] += count
        right[y] += count
        if count >= MIN_COUNT:
            frequent[x].append((y, count))
    total = sum(left.values())
    return [
        (x, y, math.log2(total * count / left[x] / right[y]), count)
        for x, row in frequent.items()
        for y, count in heapq.nlargest(TOP_K, row, key=lambda item: item[1] / right[item[0]])
    ]


def _from_joined(items):
    return lists_from((key.split("\t"), count) for key, count in items)


def counter_windows(path, tokenizer, window):
    return lists_from(Counter(window_pairs(token_lists(path, tokenizer), window)).items())


def bounter_windows(path, tokenizer, window):
    return _bounter(map("\t".join, window_pairs(token_lists(path, tokenizer), window)))


def phrases_windows(path, tokenizer, window):
    """Phrases counts adjacent words alone, so each distance is given as its own sentences."""
    return _phrases(
        tokens[start::step]
        for tokens in token_lists(path, tokenizer)
        for step in range(1, window + 1)
        for start in range(step)
    )


def nltk_windows(path, tokenizer, window):
    from nltk.collocations import BigramCollocationFinder

    padded = (token for s in token_lists(path, tokenizer) for token in s + [None] * window)
    return lists_from(BigramCollocationFinder.from_words(padded, window + 1).ngram_fd.items())


def _lines(path):
    return Path(path).read_text(encoding="utf-8").splitlines()


def counter_pairs(path):
    """Whole lines are counted, and only the distinct ones are split."""
    return _from_joined(Counter(_lines(path)).items())


def bounter_pairs(path):
    return _bounter(_lines(path))


def phrases_pairs(path):
    return _phrases(line.split("\t") for line in _lines(path))


def nltk_pairs(path):
    from nltk import FreqDist

    return _from_joined(FreqDist(_lines(path)).items())


def _bounter(keys):
    from bounter import bounter

    counts = bounter(size_mb=256)
    counts.update(keys)
    return _from_joined(counts.items())


def _phrases(sentences):
    from gensim.models.phrases import Phrases

    counts = Phrases(sentences, delimiter="\t").vocab
    return _from_joined(item for item in counts.items() if "\t" in item[0])


if __name__ == "__main__":
    print(*duckdb_lists(sys.argv[1]), sep="\n")
