import json
import subprocess
import sys

import numpy as np
import pytest

from phsic_torch import PHSIC, HashedNgrams, KernelPMI, load, save
from tests.oracles import assert_close, related_vectors, topic_texts
from tests.run_cli import run_cli

XS, YS = topic_texts(201)
LINES = [f"{x}\t{y}\n" for x, y in zip(XS, YS, strict=True)]
QUICK = ["--encoder", "hashed", "--measure", "phsic", "--kernel", "gaussian", "--kernel-rank", 30]


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, lines in [("pairs.tsv", LINES), ("x.txt", XS), ("y.txt", YS)]:
        (tmp_path / name).write_text("".join(line.rstrip("\n") + "\n" for line in lines))
    fitted = KernelPMI(HashedNgrams(64)).fit(XS, YS)
    save(fitted, "model")
    return fitted


def ok(*arguments, stdin=""):
    result = run_cli(*arguments, stdin=stdin)
    assert result.code == 0, result.err
    return result


def numbers(text):
    return [float(line) for line in text.split()]


def test_fit_then_score_equals_python():
    assert "measure: kernel-pmi" in ok("fit", "pairs.tsv", "-o", "m", "--encoder", "hashed").err
    expected = KernelPMI(HashedNgrams()).fit(XS, YS).score(XS, YS)
    scored = ok("score", "m", "-", stdin="".join(LINES))
    records, scores = zip(*(line.rsplit("\t", 1) for line in scored.out.splitlines()), strict=True)
    assert "measure: kernel-pmi" in scored.err
    assert [record + "\n" for record in records] == LINES
    assert_close([float(score) for score in scores], expected, 1e-4)


def test_scores_alone_percentiles_and_blank_lines(model, tmp_path):
    assert_close(
        numbers(ok("score", "model", "x.txt", "y.txt", "--score-only").out),
        model.score(XS, YS),
        1e-5,
    )
    ranks = ok("score", "model", "pairs.tsv", "--score-only", "--percentile").out
    assert_close(numbers(ranks), model.percentile(XS, YS), 1e-3)
    (tmp_path / "a").write_text("a\n\nc\n")
    (tmp_path / "b").write_text("x\ny\nz\n")
    result = ok("score", "model", "a", "b", "--score-only")
    assert np.isnan(numbers(result.out)).tolist() == [False, True, False]
    assert "1 of 3 rows" in result.err


def test_vector_files_and_options_reach_the_model():
    from phsic_torch import Laplacian, Linear

    xs, ys = related_vectors(50)
    np.save("x.npy", xs)
    np.save("y.npy", ys)
    options = "--kernel laplacian --kernel-y linear --bandwidth 2 --kernel-method icd --uncentred"
    ok("fit", "x.npy", "y.npy", "-o", "m", "--measure", "phsic", *options.split())
    expected = PHSIC(Laplacian(bandwidth=2, method="icd"), Linear(), centred=False).fit(xs, ys)
    assert_close(
        numbers(ok("score", "m", "x.npy", "y.npy", "--score-only").out),
        expected.score(xs, ys),
        1e-4,
    )


def test_shards_fitted_alike_merge():
    ok("fit", "-", "-o", "a", *QUICK, stdin="".join(LINES[:120]))
    ok("fit", "-", "-o", "b", "--like", "a", stdin="".join(LINES[120:]))
    ok("merge", "a", "b", "-o", "both")
    assert json.loads(ok("info", "both", "--json").out)["pairs"] == 201
    assert_close(
        load("both").score(XS, YS), load("a").partial_fit(XS[120:], YS[120:]).score(XS, YS), 1e-5
    )


def test_rerank_keeps_ids_and_extra_fields(model):
    candidates = [{"id": "a", "text": YS[1]}, {"id": "b", "text": ""}, {"id": "c", "text": YS[0]}]
    requests = [
        {"id": 7, "query": XS[0], "candidates": candidates},
        {"Context": "hi", "documents": []},
    ]
    out = ok("rerank", "model", stdin="".join(json.dumps(r) + "\n" for r in requests)).out
    first, second = map(json.loads, out.splitlines())
    assert (first["id"], second["results"]) == (7, [])
    assert [(hit["id"], hit["corpus_id"]) for hit in first["results"]] == [
        ("c", 2),
        ("a", 0),
        ("b", 1),
    ]
    assert first["results"][0]["score"] == pytest.approx(float(model.score(XS[0], YS[0])), rel=1e-4)
    assert first["results"][2]["score"] is None


def test_rerank_of_a_file_for_one_query(model):
    rows = ok("rerank", "model", "--query", XS[0], "y.txt", "-k", 3).out.splitlines()[1:]
    assert [row.split("\t")[2] for row in rows] == [
        h["text"] for h in model.rank(XS[0], YS, 3, True)
    ]


def test_a_bad_request_stops_the_pipe_or_is_answered_with_its_error():
    lines = '{"query": "a"}\n{"query": "a", "candidates": ["b"]}\n'
    stopped = run_cli("rerank", "model", stdin=lines)
    assert (stopped.code, stopped.out) == (1, "") and "line 1" in stopped.err
    replies = ok("rerank", "model", "--skip-bad-rows", stdin=lines).out.splitlines()
    assert ["error" in json.loads(reply) for reply in replies] == [True, False]


def test_search_answers_each_request_before_the_next_arrives(model):
    ok("index", "model", "y.txt", "-o", "first")
    ok("index", "first", "x.txt", "-o", "index")
    expected = [hit["text"] for hit in model.rank(XS[0], YS + XS, 2, True)]
    rows = ok("search", "index", XS[0], "-k", 2).out.splitlines()[1:]
    assert [row.split("\t")[3] for row in rows] == expected
    command = [sys.executable, "-m", "phsic_torch", "search", "index"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as pipe:
        for number in range(2):
            print(
                json.dumps({"n": number, "query": XS[0], "top_k": 2}), file=pipe.stdin, flush=True
            )
            reply = json.loads(pipe.stdout.readline())
            assert (reply["n"], [hit["text"] for hit in reply["results"]]) == (number, expected)


def test_filter_passes_records_through_unchanged(tmp_path):
    records = [f'{n},"{x}",{y}\r\n'.encode() for n, (x, y) in enumerate(zip(XS, YS, strict=True))]
    header = b"id,Source,Target\r\n"
    (tmp_path / "in.csv").write_bytes(header + b"".join(records))
    outputs = ["-o", "kept.csv", "--rejected", "rest.csv", "--scores", "scores"]
    summary = ok("filter", "in.csv", "--keep", 0.75, *outputs, *QUICK).err
    scores = np.loadtxt("scores")
    kept = scores >= np.sort(scores)[-151]
    for name, mask in [("kept.csv", kept), ("rest.csv", ~kept)]:
        chosen = [record for record, flag in zip(records, mask, strict=True) if flag]
        assert (tmp_path / name).read_bytes() == header + b"".join(chosen)
    assert "kept 151 of 201" in summary and "near the cut" in summary


def test_filter_keeps_two_files_aligned_and_may_keep_nothing(model, tmp_path):
    ok("filter", "x.txt", "y.txt", "--threshold", 1, "--model", "model", "-o", "kx", "-o", "ky")
    kept = zip(*((tmp_path / name).read_text().splitlines() for name in ("kx", "ky")), strict=True)
    assert list(kept) == [(XS[row], YS[row]) for row in (model.score(XS, YS) >= 1).nonzero()]
    nothing = ok("filter", "pairs.tsv", "--threshold", 1e9, "--model", "model")
    assert nothing.out == "" and "kept 0 of 201" in nothing.err


def test_evaluate_on_pairs_and_on_given_candidates(tmp_path):
    rows = json.loads(ok("evaluate", "pairs.tsv", "pairs.tsv", "--json", *QUICK).out)
    assert [row["scorer"] for row in rows] == ["chance", "cosine", "phsic"]
    assert rows[2]["recall_at_1_low"] > rows[0]["recall_at_1"] == pytest.approx(0.1)
    question = {"context": XS[0], "candidates": ["zzz", YS[0]], "label": 1}
    (tmp_path / "test.jsonl").write_text(json.dumps(question) + "\n")
    table = ok("evaluate", "pairs.tsv", "test.jsonl", *QUICK).out.splitlines()
    assert [line.split("\t")[1] for line in (table[1], table[3])] == ["0.5", "1"]


def test_explain(model):
    rows = ok("explain", "model", "pairs.tsv", "--pair", XS[3], YS[3], "-k", 1).out.splitlines()
    found = model.explain(XS[3], YS[3], XS, YS)
    assert [row.split("\t")[1] for row in rows[1:]] == [found.raising[0].x, found.lowering[0].x]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit pairs.tsv -o pairs.tsv", "both an input and an output"),
        ("score model pairs.tsv -o model", "both an input and an output"),
        ("fit pairs.tsv -o m --encoder hashed --bandwidth 1", "--kernel gaussian"),
        ("fit pairs.tsv -o m --measure phsic --ridge 0", "--measure kernel-pmi"),
        ("fit pairs.tsv -o m --encoder missing.vec", "does not exist"),
        ("fit pairs.tsv -o m --encoder hashed --device cuda:9", "not available"),
        ("fit - -o m --encoder hashed", "at least 2"),
        ("filter pairs.tsv --keep 1 --threshold 0", "--keep"),
        ("filter x.txt y.txt --keep 0.5", "twice"),
        ("search model hello", "not index"),
    ],
)
def test_misuse_ends_in_one_line_and_writes_nothing(command, message, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run_cli(*command.split(), stdin=LINES[0])
    assert (result.code, result.out) == (1, "")
    assert message in result.err.splitlines()[-1]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_demo_falls_back_to_the_hashed_encoder(monkeypatch):
    def no_network(name):
        raise OSError("no network")

    monkeypatch.setenv("PHSIC_CACHE", "unshared")
    monkeypatch.setattr("phsic_kernels.encoders.sentence.load_model", no_network)
    monkeypatch.setattr(HashedNgrams.__init__, "__defaults__", (128,))
    result = ok("demo")
    assert "using the hashed encoder" in result.err
    assert "from platform one" in result.out and "olive oil" in result.out.split("Streaming")[1]


def test_help_imports_nothing_heavy():
    code = (
        "import sys, phsic_torch.cli.app; print({'torch', 'numpy', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_model_fitted_on_vector_files_claims_no_encoder():
    np.save("x.npy", related_vectors(30)[0])
    ok("fit", "x.npy", "x.npy", "-o", "m")
    assert "fitted on vectors" in run_cli("score", "m", "pairs.tsv").err


def test_added_fields_are_named_for_what_they_hold():
    record = json.dumps({"context": XS[0], "response": YS[0]})
    assert "percentile" in json.loads(ok("score", "model", "-", "--percentile", stdin=record).out)
    request = json.dumps({"query": "a", "candidates": [{"text": "b", "score": 77}]})
    assert json.loads(ok("rerank", "model", stdin=request).out)["results"][0]["input_score"] == 77


def test_evaluate_notices_a_leak_and_takes_a_saved_model():
    result = ok("evaluate", "pairs.tsv", "pairs.tsv", "--model", "model", *QUICK)
    assert "201 of 201 test pairs" in result.err
    assert result.out.splitlines()[-1].startswith("saved\t")
