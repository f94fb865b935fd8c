"""Which encoding a file is in."""

import codecs
import re

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # starts like UTF-16's, so it comes first
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_SAMPLE_BYTES = 2**16

# A lone surrogate is invalid in UTF-8, so undecodable bytes of any encoding spoil just their line.
SPOIL = "phsic-spoil-line"
codecs.register_error(SPOIL, lambda error: ("\udcff", getattr(error, "end", 0)))


def byte_order_mark(head: bytes) -> tuple[bytes, str | None]:
    return next((mark for mark in _MARKS.items() if head.startswith(mark[0])), (b"", None))


def unmarked_utf16(head: bytes) -> str | None:
    """UTF-16 without a mark shows as a zero in every other byte."""
    sample = head[:4096]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) >= max(len(sample) // 4, 2) and min(even, odd) * 8 <= max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def guess_encoding(data: bytes) -> str | None:
    """The encoding of bytes that are not all ASCII. None if they are not text."""
    start = len(re.split(rb"[\x80-\xff]", data, maxsplit=1)[0])
    sample = data[start : start + _SAMPLE_BYTES]
    text = sample.decode("utf-8", "replace")
    invalid = text.count("\ufffd") - sample.count("\ufffd".encode())
    if 2 * invalid <= len(text) - len(text.encode("ascii", "ignore")):
        return "utf-8"
    if b"\0" in sample:
        return None
    # Western accents stand alone among ASCII letters; other scripts come in runs.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", sample)]
    if 3 * sum(run for run in runs if run > 2) <= sum(runs):
        old_mac = b"\r" in data and b"\n" not in data  # whose accents lie below 0xA0
        low = len(re.findall(rb"[\x80-\x9f]", sample))
        return "mac-roman" if old_mac and 2 * low > sum(runs) else "cp1252"

    from charset_normalizer import from_bytes

    best = from_bytes(sample[: sample.rfind(b"\n") + 1] or sample).best()
    if best is None or "a\t\n".encode(best.encoding) != b"a\t\n":
        return None
    return codecs.lookup(best.encoding).name
