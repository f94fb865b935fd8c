"""The memory outside a count's budget: its vocabulary, and one very long line. Linux only.

usage: python -m benchmarks.counting_memory PROSE.txt.gz
"""

import gzip
import multiprocessing
import re
import sys
import tempfile
from pathlib import Path

from phsic_torch import StreamingPMI

WORDS, STEP, LINE_BYTES = 1_000_000, 20_000, 104_000_000


def status(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1])


def bytes_a_word(ours: bool) -> float:
    """The growth of resident memory from one million words to two."""
    StreamingPMI().update_documents(["a b " * 5_000_000], 1).lists()  # loads numba beforehand
    model, ids, words = StreamingPMI(counter="exact", buffer=STEP), {}, []
    for start in range(0, 2 * WORDS, STEP):
        if start == WORDS:
            before = status("VmRSS")
        fresh = [f"word{number}" for number in range(start, start + STEP)]
        if ours:
            model.update(fresh, ["x"] * STEP)
        else:
            ids.update(zip(fresh, range(start, start + STEP), strict=True))
            words += fresh
    return (status("VmRSS") - before) / WORDS


def peak_bytes(path: Path) -> int:
    StreamingPMI().update_files(path, 5).count("of", "the")
    return status("VmHWM")


def main() -> None:
    text = gzip.decompress(Path(sys.argv[1]).read_bytes())
    text = text * (LINE_BYTES // len(text) + 1)
    text = text[: text.rindex(b" ", 0, LINE_BYTES)]
    fresh_processes = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with fresh_processes as pool, tempfile.TemporaryDirectory() as folder:
        ours, plain = pool.map(bytes_a_word, [True, False], 1)
        print(f"a new word: {ours:.0f} bytes with its counts; {plain:.0f} in a list and a dict")
        paths = [Path(folder, "line.txt"), Path(folder, "lines.txt")]
        paths[0].write_bytes(text.replace(b"\n", b" "))
        paths[1].write_bytes(text)
        line, lines = (peak / 2**30 for peak in pool.map(peak_bytes, paths, 1))
        print(f"104 MB with a window of 5: {line:.2f} GB on one line; {lines:.2f} GB in lines")


if __name__ == "__main__":
    main()
