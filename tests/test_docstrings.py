"""Every public name explains itself and its arguments, with an example that runs."""

import doctest
import inspect
import re

import matplotlib.pyplot as plt
import pytest

import phsic_torch

# Users are handed these, and never call the class.
NOT_CONSTRUCTED = {
    "CandidateFile",
    "ConversationFile",
    "Explanation",
    "FilterResult",
    "Index",
    "InputError",
    "PairFile",
    "TextFile",
    "TranslationScorer",
}

public = pytest.mark.parametrize("name", phsic_torch.__all__)


def members(value):
    """The value, and the public methods and properties that we wrote for it."""
    yield value
    for name, member in inspect.getmembers(value) if inspect.isclass(value) else ():
        function = getattr(member, "fget", member)
        is_ours = inspect.isfunction(function) and function.__module__.startswith("phsic_")
        if is_ours and not name.startswith("_"):
            yield function


def arguments(value):
    if value.__name__ in NOT_CONSTRUCTED or (inspect.isclass(value) and issubclass(value, tuple)):
        return []
    names = [name for name in inspect.signature(value).parameters if name not in ("self", "cls")]
    if value.__name__.startswith("read_"):  # their **options are explained one by one
        return [*names[:-1], "encoding", "skip_bad_rows", "max_record_mb"]
    return names


@public
def test_each_argument_is_explained(name):
    for member in members(getattr(phsic_torch, name)):
        text = inspect.getdoc(member)
        assert text, member
        missing = [a for a in arguments(member) if not re.search(rf"^ +\**{a}\b.*:", text, re.M)]
        assert missing == [], member


@public
def test_the_example_runs(name, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    value = getattr(phsic_torch, name)
    assert ">>>" in value.__doc__
    if name == "SentenceEncoder":
        request.getfixturevalue("default_model")
    for member in members(value):
        example = doctest.DocTestParser().get_doctest(member.__doc__ or "", {}, name, None, 0)
        assert doctest.DocTestRunner().run(example).failed == 0
    plt.close("all")
