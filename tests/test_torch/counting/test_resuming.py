"""Whatever happens to a log between runs, a record counts once, or the user is told."""

import gzip
import random
import threading
import warnings

import pytest

from phsic_torch import InputError, StreamingPMI, load, save
from phsic_torch.counting import inputs, resume
from phsic_torch.counting.checkpoints import sole_writer
from tests.run_cli import run_cli
from tests.test_streaming import oracle
from tests.test_torch.counting.test_files import DOCUMENTS, LINES, conllu, write
from tests.test_torch.counting.test_inputs import counts_of

BANNER = [f"banner line {number}\n" for number in range(20)]


def true_counts(*texts, window=1, two_sided=False):
    lines = [line.split() for text in texts for line in "".join(text).splitlines()]
    return oracle.pair_counts(lines, window, two_sided)


def reloaded(model, path, as_released=False):
    if as_released:
        for mark in model.ledger.bookmarks:
            mark.milestones, mark.tail, mark.last = [], [], []
            mark.tail_sizes, mark.folder = [], ""
    save(model, path)
    return load(path)


class Log:
    """app.log and its rotated files in one folder, and all that was ever written to them."""

    def __init__(self, folder, draw, banner):
        self.path, self.draw, self.banner = folder / "app.log", draw, "".join(banner)
        self.texts, self.unwritten = [self.banner], ""
        write(self.path, self.banner)

    def append(self, text):
        self.texts[-1] += text
        with self.path.open("a") as file:
            file.write(text)

    def grow(self):
        lines = self.draw.choices(LINES, k=self.draw.choice([1, 1, 2, 15, 40, 150]))
        self.append(self.unwritten + "".join(lines))
        self.unwritten = ""

    def half_line(self):
        line = self.unwritten or self.draw.choice(LINES)
        cut = self.draw.randrange(len(line))
        self.append(line[:cut])
        self.unwritten = line[cut:]

    def rotate(self, by_copy=False):
        self.append(self.unwritten)
        for old in sorted(self.path.parent.glob("app.log.*"), reverse=True):
            old.rename(old.with_name(f"app.log.{int(old.name[8:10]) + 1:02}{old.name[10:]}"))
        if by_copy:
            self.path.with_name("app.log.01").write_bytes(self.path.read_bytes())
        else:
            self.path.rename(self.path.with_name("app.log.01"))
        self.texts.append("" if by_copy else self.banner)
        self.unwritten = ""
        write(self.path, self.texts[-1])

    def copy_and_truncate(self):
        self.rotate(by_copy=True)

    def compress(self):
        for old in self.path.parent.glob("app.log.??"):
            old.with_name(old.name + ".gz").write_bytes(gzip.compress(old.read_bytes()))
            old.unlink()

    def change(self):
        events = self.grow, self.half_line, self.rotate, self.copy_and_truncate, self.compress
        self.draw.choices(events, [4, 3, 1, 1, 1])[0]()


@pytest.mark.filterwarnings("ignore:.*(counted before|taken as new)")
@pytest.mark.parametrize("seed", range(16))
def test_random_histories_of_logs_count_each_record_once(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(inputs, "_TEXTS_PER_BATCH", draw.choice([23, 1000]))
    banner = draw.choice([[], BANNER, BANNER, BANNER[:3], BANNER * 4])
    window, two_sided = draw.choice([(1, False), (2, True), (None, False)])
    (tmp_path / "logs").mkdir()
    logs = [Log(tmp_path / "logs" / host, draw, banner) for host in "ab"[: 1 + seed % 2]]
    logs[0].grow()
    model = StreamingPMI()
    for _ in range(6):
        for _ in range(draw.randrange(5)):
            draw.choice(logs).change()
        given = tmp_path / draw.choice(["logs", "logs/*/app.log*"])
        model.update_files(given, window, two_sided=two_sided)
        model = reloaded(model, tmp_path / "saved", as_released=seed % 4 == 3)
    texts = [text for log in logs for text in log.texts]
    truth = true_counts(*texts, window=window, two_sided=two_sided)
    assert counts_of(model) == truth
    pair = next(iter(truth))
    assert model.pmi(*pair) == pytest.approx(oracle.pmi_table(truth)[pair])


@pytest.mark.parametrize("seed", [*range(6), 15, 39])
def test_a_count_of_the_live_log_alone_is_right_or_says_so(tmp_path, seed):
    log = Log(tmp_path, random.Random(seed), BANNER * (seed % 2))
    model = StreamingPMI()
    for _ in range(8):
        log.grow()
        with warnings.catch_warnings(record=True, action="always") as told:
            try:
                model.update_files(log.path, 1)
            except InputError as error:
                told.append(error)
        assert told or counts_of(model) == true_counts(*log.texts)
        if told:  # and doing as it says mends it
            model.update_files(tmp_path / "app.log*", 1)
            assert counts_of(model) == true_counts(*log.texts)
        log.change(), log.change()


@pytest.mark.parametrize("name", ["app.log", "app.log.1", "elsewhere.gz"])
@pytest.mark.parametrize("as_released", [False, True])
def test_a_half_written_line_counts_once_and_whole(tmp_path, name, as_released):
    path = write(tmp_path / "app.log", [*LINES[:90], "strong gree"])
    model = reloaded(StreamingPMI().update_files(path, 1), tmp_path / "saved", as_released)
    assert model.count("strong", "gree") == 1
    path.unlink()
    text = "".join([*LINES[:90], "strong green tea\n", *LINES[90:99]]).encode()
    (tmp_path / name).write_bytes(gzip.compress(text) if "gz" in name else text)
    with warnings.catch_warnings(action="error"):
        assert counts_of(model.update_files(tmp_path / name, 1)) == true_counts(text.decode())


def test_a_sketch_tells_of_the_cut_word_that_it_cannot_take_back(tmp_path):
    model = StreamingPMI(counter="count-min", memory="64KB")
    model.update_files(write(tmp_path / "log", ["hot tea\n", "my strong gree"]), 1)
    with pytest.warns(UserWarning, match="record 2 was half written.*1 pair of the cut word"):
        model.update_files(write(tmp_path / "log", ["hot tea\n", "my strong green tea\n"]), 1)
    model = reloaded(model, tmp_path / "saved")
    pairs = ("my", "strong"), ("strong", "green"), ("green", "tea")
    assert [model.count(*pair) for pair in pairs] == [1, 1, 1]


@pytest.mark.parametrize(
    ("name", "text", "cut", "options"),
    [
        ("a.tsv", "a\tb\nc\tdog\ne\tf\n", 7, {"pairs": True, "header": False}),
        ("a.tsv", "a\tb\t2\nc\td\t15\n", 11, {"pairs": True, "header": False, "weight": 3}),
        ("a.txt", "a b\n\nc d\ne f\n\ng h\n", 9, {"window": 1, "paragraphs": True}),
        ("a.txt", "a b\nWe won. The end\n", 14, {"sentences": True}),
        ("a.conllu", "".join(conllu("new", "a/a/X b/b/X", "c/c/X d/d/X")), 50, {}),
    ],
)
def test_any_kind_of_last_record_may_grow(tmp_path, name, text, cut, options):
    model = StreamingPMI().update_files(write(tmp_path / name, text[:cut]), **options)
    model.update_files(write(tmp_path / name, text), **options)
    assert counts_of(model) == counts_of(StreamingPMI().update_files(tmp_path / name, **options))


def test_a_small_copy_beside_its_original_counts_with_a_warning(tmp_path):
    model = StreamingPMI().update_files(write(tmp_path / "a.txt", LINES[:20]), 1)
    with pytest.warns(UserWarning, match="20 records or more that came before in a.txt"):
        model.update_files(write(tmp_path / "b.txt", LINES[:20]), 1)
    assert counts_of(model) == true_counts(LINES[:20] * 2)


@pytest.mark.parametrize("start", [["ok now\n"] * 3, BANNER, LINES[:3]])
def test_a_namesake_on_another_host_that_starts_alike(tmp_path, start):
    first = write(tmp_path / "host1" / "a.log", start)
    second = write(tmp_path / "host2" / "a.log", [*start, "ok now\n", "ok now\n"])
    with pytest.warns(UserWarning, match="taken as new"):
        model = StreamingPMI().update_files(first, 1).update_files(second, 1)
    assert counts_of(model) == true_counts(start, second.read_text())

    model = StreamingPMI().update_files(first, 1)
    first.unlink()  # so it may have moved
    with pytest.warns(UserWarning, match=f"its first {len(start)} records went uncounted"):
        assert counts_of(model.update_files(second, 1)) == true_counts(second.read_text())


def test_a_log_of_like_lines_cannot_be_told_from_its_successor(tmp_path):
    model = StreamingPMI().update_files(write(tmp_path / "a.log", ["ok now\n"] * 3), 1)
    with pytest.warns(UserWarning, match="If it is another log"):
        model.update_files(write(tmp_path / "a.log", ["ok now\n"] * 5), 1)


@pytest.mark.filterwarnings("error")
def test_a_copied_folder_goes_on_in_silence(tmp_path):
    model = StreamingPMI().update_files(write(tmp_path / "here" / "a.log", LINES[:70]), 1)
    model.update_files(write(tmp_path / "there" / "a.log", LINES[:99]), 1)
    assert counts_of(model) == true_counts(LINES[:99])


A, B = LINES[:100], LINES[100:200]


@pytest.mark.parametrize("batch", [3, 1000])
@pytest.mark.parametrize(
    ("name", "lines"),
    [("b.log", B + A), ("both", B + A), ("a.log", A + A), ("end", A[-10:] + LINES[300:400])],
    ids=["appended", "joined", "doubled", "tail"],
)
def test_counted_records_that_turn_up_inside_an_input_are_told(
    tmp_path, monkeypatch, batch, name, lines
):
    monkeypatch.setattr(inputs, "_TEXTS_PER_BATCH", batch)
    files = [write(tmp_path / "a.log", A), write(tmp_path / "b.log", B)]
    model = reloaded(StreamingPMI().update_files(files, 1), tmp_path / "saved")
    files[1].unlink()
    with pytest.warns(UserWarning, match="holds the last records counted from a.log"):
        model.update_files(write(tmp_path / name, lines), 1)


@pytest.mark.filterwarnings("error")
def test_lines_that_merely_recur_are_not(tmp_path):
    beats = ["still alive\n"] * 20
    model = StreamingPMI().update_files(write(tmp_path / "a.log", A + beats), 1)
    model.update_files(write(tmp_path / "b.log", B + beats + A[::-1] + B[:5]), 1)
    model.update_files(write(tmp_path / "c.log", LINES[300:400] + B[:5]), 1)
    assert counts_of(model) == true_counts(A, A, B, beats * 2, B[:5] * 2, LINES[300:400])


@pytest.mark.parametrize("kept", [LINES[:100], [*LINES[:20], *LINES[21:200]]])
def test_a_shortened_file_is_refused(tmp_path, kept):
    model = StreamingPMI().update_files(write(tmp_path / "a.txt", LINES[:200]), 1)
    with pytest.raises(InputError, match="but then differs"):
        model.update_files(write(tmp_path / "a.txt", kept), 1)
    assert counts_of(model) == oracle.pair_counts(DOCUMENTS[:200], 1)


def test_pipes_that_share_a_banner(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "_TEXTS_PER_BATCH", 7)
    texts = "".join(BANNER + LINES[:50]), "".join(BANNER + LINES[50:99])
    resumed = "pmi", "-", "--resume", tmp_path / "saved", "--save", tmp_path / "saved"
    run_cli("pmi", "-", "--window", 1, "--save", tmp_path / "saved", stdin=texts[0])
    with monkeypatch.context() as patch:
        patch.setattr(resume, "_PIPE_BYTES_HELD", 10)
        assert "but then differs" in run_cli(*resumed, stdin=texts[1]).err
    assert "taken as new" in run_cli(*resumed, stdin=texts[1]).err
    assert "skipped 70 records" in run_cli(*resumed, stdin=texts[0]).err
    assert counts_of(load(tmp_path / "saved")) == true_counts(*texts)


def test_files_that_are_all_empty_are_an_error(tmp_path):
    with pytest.raises(InputError, match="hold no records"):
        StreamingPMI().update_files([write(tmp_path / name, []) for name in "ab"])


def test_a_second_run_waits_for_the_first_and_keeps_its_counts(tmp_path):
    saved, text = tmp_path / "saved", write(tmp_path / "b.txt", ["wet rain\n"])
    save(StreamingPMI(), saved)
    results = []

    def second_run():
        with pytest.raises(OSError, match="another count is saving"):
            StreamingPMI().update_files(text, checkpoint=saved)
        results.append(run_cli("pmi", text, "--resume", saved, "--save", saved))

    with sole_writer(saved, wait=False):
        (thread := threading.Thread(target=second_run)).start()
        thread.join(0.5)
        assert not results
        save(StreamingPMI().update_documents(["hot tea"]), saved)
    thread.join()
    assert results[0].code == 0
    assert counts_of(load(saved)) == oracle.pair_counts([["hot", "tea"], ["wet", "rain"]])
