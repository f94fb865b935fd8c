import codecs
import csv
import gzip

import pytest

from phsic_torch import InputError, read_pairs, read_texts

from .samples import NAMES, PAIRS, numbered, spreadsheet, tsv

CSV = spreadsheet(lineterminator="\n")
SAME_PAIRS = {
    "plain.tsv": tsv(),
    "plain.txt": tsv(),
    "no-suffix": CSV,
    "UPPER.TSV": tsv(),
    "tabs.csv": tsv(),
    "commas.tsv": CSV,
    "header.tsv": tsv([NAMES, *PAIRS]),
    "capitals.csv": spreadsheet(names=("Context", " RESPONSE ")),
    "plurals.csv": spreadsheet(names=("Questions", "Answers")),
    "languages.tsv": tsv([("en", "de"), *PAIRS]),
    "identifiers.csv": spreadsheet(names=("user_turn", "agent_turn")),
    "no-header.csv": spreadsheet(names=None),
    "bom.csv": codecs.BOM_UTF8 + CSV.encode(),
    "utf16le.txt": codecs.BOM_UTF16_LE + tsv().encode("utf-16-le"),
    "utf16be.csv": codecs.BOM_UTF16_BE + CSV.encode("utf-16-be"),
    "utf16-unmarked.csv": CSV.encode("utf-16-le"),
    "utf32.csv": CSV.encode("utf-32"),
    "windows.csv": CSV.encode("cp1252"),
    "old-mac.csv": CSV.replace("\n", "\r").encode("mac-roman"),
    "crlf.tsv": tsv().replace("\n", "\r\n"),
    "cr.tsv": tsv().replace("\n", "\r"),
    "unfinished.tsv": tsv()[:-1],
    "blank-rows.tsv": "\n" + tsv().replace("\n", "\n\n\t\n  \n"),
    "blank-rows.csv": CSV.replace("\n", "\n,\n"),
    "title.csv": "Support chats, March\n\n" + CSV,
    "title-without-gap.csv": "Support chats, March\n" + CSV,
    "padded-title.csv": "Support chats,\nExported,2031-03-01\n,\n" + CSV,
    "comment.tsv": "# made by export.sh\n" + tsv(),
    "semicolons.csv": spreadsheet(delimiter=";"),
    "semicolons-no-header.csv": spreadsheet(names=None, delimiter=";"),
    "pipes.txt": spreadsheet(delimiter="|"),
    "sep-line.csv": "sep=;\r\n" + spreadsheet(delimiter=";"),
    "all-quoted.csv": spreadsheet(quoting=csv.QUOTE_ALL),
    "all-quoted.tsv": spreadsheet(delimiter="\t", quoting=csv.QUOTE_ALL),
    "spreadsheet.tsv": spreadsheet(delimiter="\t"),
    "trailing-separator.csv": CSV.replace("\n", ",\n"),
    "trailing-tab.tsv": tsv().replace("\n", "\t\n"),
    "spaced.csv": "".join(line.replace(",", ", ", 1) for line in CSV.splitlines(keepends=True)),
    "reordered.csv": spreadsheet(
        [(y, "a note", n, x) for n, (x, y) in enumerate(PAIRS)], ("Target", "note", "id", "Source")
    ),
    "pandas-index.csv": spreadsheet(
        [(n, *p) for n, p in enumerate(PAIRS)], ("", "Frage", "Antwort")
    ),
    "numbered.tsv": tsv([(str(n), *pair) for n, pair in enumerate(PAIRS)]),
}


@pytest.mark.parametrize("name", SAME_PAIRS)
def test_every_way_of_saving_gives_the_same_pairs(write, name):
    assert list(read_pairs(write(name, SAME_PAIRS[name]))) == PAIRS


@pytest.mark.parametrize("name", SAME_PAIRS)
def test_and_so_does_gzip_on_standard_input(stdin, name):
    content = SAME_PAIRS[name]
    content = content.encode() if isinstance(content, str) else content
    assert list(read_pairs(stdin(gzip.compress(content)))) == PAIRS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            '"Hi\tSalut\nBye\tAdieu\nOk"\tOui\n',
            [('"Hi', "Salut"), ("Bye", "Adieu"), ('Ok"', "Oui")],
        ),
        ('"a\tb"\n"c\td\n', [('"a', 'b"'), ('"c', "d")]),
        ('"Stop!"\tHe said "go".\n', [('"Stop!"', 'He said "go".')]),
        ('"a, b"\t"say ""c"""\n', [("a, b", 'say "c"')]),
        ('5" nail\t"say ""c"""\n', [('5" nail', 'say "c"')]),
        ('a\t"one\ntwo"\n"b\tc"\td\ne\tf\n', [("a", "one\ntwo"), ("b\tc", "d"), ("e", "f")]),
        ("a\rb\tc\u2028d\ne\x0cf\tg\x85h\n", [("a\rb", "c\u2028d"), ("e\x0cf", "g\x85h")]),
        ("a\t\n\tb\nc\td\n", [("a", ""), ("", "b"), ("c", "d")]),
        ("x\ty\nx\tz\nw\ty\n", [("x", "y"), ("x", "z"), ("w", "y")]),
        ("to\tgo\nquestion\tanswer\n", [("to", "go"), ("question", "answer")]),
        (
            "hi\thello\nhow are you\tfine thanks\n",
            [("hi", "hello"), ("how are you", "fine thanks")],
        ),
        ("NA\tnull\n007\t1e5\n1\t2\n", [("NA", "null"), ("007", "1e5"), ("1", "2")]),
        ("#tag\tone\n#more\ttwo\n", [("#tag", "one"), ("#more", "two")]),
        ("cafe\u0301\tcafé\n", [("cafe\u0301", "café")]),
    ],
)
def test_tsv_keeps_what_is_text(write, content, expected):
    assert list(read_pairs(write("a.tsv", content))) == expected


def test_quotes_within_csv_text(write):
    content = 'context,response\n"Hi" she said,a 5" nail\n"one\r\n\r\n""two""",x\n'
    expected = [('"Hi" she said', 'a 5" nail'), ('one\r\n\r\n"two"', "x")]
    assert list(read_pairs(write("a.csv", content))) == expected


def test_a_space_may_precede_a_quoted_csv_cell(write):
    content = 'context,response\na, "b, c"\n "d, e",f\n"g, ""h""", i\n'
    expected = [("a", "b, c"), ("d, e", "f"), ('g, "h"', " i")]
    assert list(read_pairs(write("a.csv", content))) == expected


@pytest.mark.parametrize("separator", ",\t")
def test_cells_are_never_converted(write, separator):
    rows = [("NA", "null"), ("007", "1e5"), ("True", "nan")]
    assert list(read_pairs(write("a.txt", spreadsheet(rows, delimiter=separator)))) == rows


def test_word_pairs_may_be_separated_by_a_space(write):
    assert list(read_pairs(write("a.txt", "new york\nlos angeles\n")))[1] == ("los", "angeles")


@pytest.mark.parametrize("separator", ",\t")
def test_quoted_cells_may_cross_blocks(write, small_blocks, separator):
    rows = [*numbered(300), ("long\n" * 900, "end"), *numbered(20)]
    assert list(read_pairs(write("a.txt", spreadsheet(rows, delimiter=separator)))) == rows


def test_a_stray_quote_before_a_long_tsv_stays_text(write):
    rows = [('"Hi', "there"), *[("a " * 500, "b")] * 2500]
    assert list(read_pairs(write("a.tsv", tsv(rows)))) == rows


def test_guesses_are_said_once_in_one_line(write, caplog):
    pairs = read_pairs(write("a.csv", spreadsheet(delimiter=";").encode("cp1252")))
    assert list(pairs) == list(pairs)
    (line,) = caplog.messages
    assert all(word in line for word in ("a.csv", "cp1252", "`encoding=`"))
    assert pairs.account.endswith(
        "a.csv: CSV split at ';' with a header; x is context, y is response; 4 pairs"
    )


def test_a_clean_file_needs_no_guess(write, caplog):
    list(read_pairs(write("a.tsv", tsv())))
    assert not caplog.messages


def test_options_override_the_guesses(write):
    assert next(iter(read_pairs(write("a.csv", CSV), header=False))) == NAMES
    assert list(read_pairs(write("a.tsv", tsv()), header=True)) == PAIRS[1:]
    assert list(read_pairs(write("a.csv", "a;b,c\n"), separator=",")) == [("a;b", "c")]
    polish = write("a.tsv", "żółw\tłąka\n".encode("cp1250"))
    assert list(read_pairs(polish, encoding="cp1250")) == [("żółw", "łąka")]


@pytest.mark.parametrize(
    ("encoding", "row"),
    [
        ("cp1251", ("Где находится ближайшая станция метро?", "Идите прямо, потом налево.")),
        ("shift_jis", ("一番近い駅はどこですか。", "まっすぐ行って、左に曲がってください。")),
        ("gbk", ("请问最近的地铁站在哪里？", "一直往前走，然后向左转就到了。")),
    ],
)
def test_other_legacy_encodings_are_guessed_aloud(write, caplog, encoding, row):
    assert list(read_pairs(write("a.tsv", tsv([row] * 9).encode(encoding)))) == [row] * 9
    assert "`encoding=`" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("padding", range(992, 997))
def test_the_first_accent_may_come_late(write, small_blocks, encoding, padding):
    rows = [("a" * padding, "€é"), ("b", "c")]
    assert list(read_pairs(write("a.tsv", tsv(rows).encode(encoding)))) == rows


def test_fields_by_name_or_number(write):
    path = write("a.csv", "one,two,three,n\na,b,c,2\nd,e,f,0.5\n")
    assert list(read_pairs(path, x="THREE", y=1)) == [("c", "a"), ("f", "d")]
    (batch,) = read_pairs(path, x="2", y="three", weight="n").batches(9)
    assert (batch.xs, batch.weights.tolist()) == (["b", "e"], [2, 0.5])
    with pytest.raises(InputError, match=r"'one' \('a'\), 'two' \('b'\).*`x=` and `y=`"):
        list(read_pairs(path))
    with pytest.raises(InputError, match="no field 'four' for `x=`"):
        list(read_pairs(path, x="four", y=1))
    with pytest.raises(InputError, match="no field 0 for `y=`"):
        list(read_pairs(path, x=1, y=0))


def test_a_rating_is_not_taken_for_a_missing_side(write):
    with pytest.raises(InputError, match="`x=` and `y=`"):
        list(read_pairs(write("a.csv", "id,response,rating\n1,Yes,4\n2,No,5\n")))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", 'a,b\tc\n\n"d"\r\n', ["a,b\tc", "", '"d"']),
        (
            "a.csv",
            'Text\nYes, please\nNo, thanks\n"Well, ""no"""\n',
            ["Yes, please", "No, thanks", 'Well, "no"'],
        ),
        ("a.csv", "id,review\n1,Good fun\n2,Too long\n", ["Good fun", "Too long"]),
        ("a.tsv", tsv(), [y for _, y in PAIRS]),
        ("a.tsv", "Yes, please\nNo, thanks\n", ["Yes, please", "No, thanks"]),
        ("a.jsonl", '{"title": "T", "text": "One"}\n', ["One"]),
        ("a.jsonl", '"One"\n"Two"\n', ["One", "Two"]),
        ("a.txt", '{"a": 1} is a dict\nor so\n', ['{"a": 1} is a dict', "or so"]),
        ("a.txt", "[1] A footnote\n{x} too\n", ["[1] A footnote", "{x} too"]),
    ],
)
def test_texts_are_lines_or_one_field(write, name, content, expected):
    assert list(read_texts(write(name, content))) == expected


def test_texts_by_field_or_as_whole_lines(write):
    path = write("a.tsv", tsv())
    assert list(read_texts(path, field=1)) == [x for x, _ in PAIRS]
    assert list(read_texts(path, format="text")) == tsv().splitlines()


@pytest.mark.parametrize(
    "name",
    [
        "dialogue/selfdialogue.train40k",
        "parallel/ntrex.en-zh",
        "parallel/ntrex.en-de",
        "dialogue/sgd.train20k",
    ],
)
def test_real_unquoted_files_are_read_as_written(data, name):
    path = data / f"{name}.tsv.gz"
    lines = gzip.decompress(path.read_bytes()).decode().split("\n")[:-1]
    assert list(read_pairs(path)) == [tuple(line.split("\t")) for line in lines]
