"""Model-written pairs, and files of them made by independent writers."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

PAIRS = [
    ("Where is the café?", "Next to the bank, on the left."),
    ("Do you like jazz?", 'I "love" it.'),
    ("What time is it?", "Half past two; nearly."),
    ("Is it raining?", "No, it is sunny."),
]
NAMES = ("context", "response")


def tsv(rows=PAIRS):
    return "".join("\t".join(row) + "\n" for row in rows)


def spreadsheet(rows=PAIRS, names=NAMES, **dialect):
    text = io.StringIO(newline="")
    csv.writer(text, **dialect).writerows([names, *rows] if names else rows)
    return text.getvalue()


def records(rows=PAIRS, names=NAMES):
    return [dict(zip(names, row, strict=True)) for row in rows]


def json_lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def parquet(values, **options):
    stream = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(values), stream, **options)
    return stream.getvalue()


def zipped(data, names=("pairs.tsv",)):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), data)
    return stream.getvalue()


FORMATS = {
    "tsv": lambda rows: spreadsheet(rows, delimiter="\t").encode(),
    "csv": lambda rows: spreadsheet(rows).encode(),
    "jsonl": lambda rows: json_lines(records(rows)).encode(),
    "json": lambda rows: json.dumps(records(rows), indent=1).encode(),
    "parquet": lambda rows: parquet(records(rows), row_group_size=64),
}
COMPRESSORS = {
    "gz": lambda data: gzip.compress(data, mtime=0),
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
    "zip": zipped,
}


def numbered(count):
    return [
        (f"question {n} é", f"answer,\n{n}" if n % 7 == 0 else f"answer {n}") for n in range(count)
    ]
