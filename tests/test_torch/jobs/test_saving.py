import json
import pickle
import re
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from phsic_torch import InputError, load, save, saving
from tests.test_torch.files.test_properties import damaged, quick

from .saved_samples import MODELS, mutated, resealed


@pytest.fixture(scope="module", params=MODELS)
def saved(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.phsic"
    save(MODELS[request.param](), path)
    return path.read_bytes()


@pytest.mark.parametrize("name", MODELS)
def test_equal_models_give_equal_bytes_and_come_back_the_same(tmp_path, name, device):
    model = MODELS[name]()
    save(model, tmp_path / "a")
    save(MODELS[name](), tmp_path / "b")
    loaded = load(tmp_path / "a", device=device)
    save(loaded, tmp_path / "c")
    assert type(loaded) is type(model)
    assert loaded.summary() == model.summary()
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_the_file_is_safetensors_with_the_documented_checksum(write, saved):
    with safetensors.safe_open(write("a", saved), framework="pt") as file:
        description = json.loads(file.metadata()["phsic-torch"])
    checksum = description["checksum"]
    assert description["version"] == 1
    assert xxhash.xxh3_128_hexdigest(saved.replace(checksum.encode(), b"", 1)) == checksum


def test_shared_strided_and_empty_tensors_survive(write):
    matrix = torch.arange(6.0).reshape(2, 3)
    tensors = [matrix, matrix, matrix.T, matrix[1], torch.zeros(0, 4), torch.tensor(True)]
    state = {"tensors": tensors, "plain": {"text": "é\ud800", "big": 2**70, "none": None}}
    _, found = saving.read_state(write("a", resealed("index", state)))
    assert found["plain"] == state["plain"]
    assert all(map(torch.equal, found["tensors"], tensors))
    assert len(found["tensors"]) == len(tensors)


def test_every_cut_and_every_altered_byte_is_refused(write):
    whole = resealed("index", {"values": torch.arange(3.0)})
    for at in range(len(whole)):
        with pytest.raises(InputError, match=r"model is (cut off|empty|not a file saved)"):
            saving.read_state(write("model", whole[:at]))
        with pytest.raises(InputError, match=r"model (is|was|has format version) "):
            saving.read_state(write("model", whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]))
    with pytest.raises(InputError, match="checksum does not match"):
        saving.read_state(write("model", whole + b" "))


def test_a_tensor_cannot_claim_more_than_the_file_holds(write):
    with pytest.raises(InputError, match=r"state\.rows has shape"):
        load(write("a", resealed("index", {"rows": torch.empty(10**12, 0)})))


def test_newer_files_ask_for_a_newer_release(write, saved):
    with pytest.raises(InputError, match=r"new has format version 2.*Install a newer"):
        load(write("new", saved.replace(b'"version\\":1}', b'"version\\":2}')))
    with pytest.raises(InputError, match=r"holds a 'os\.system'"):
        load(write("new", resealed("os.system", {})))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_foreign_files_are_refused_and_run_nothing(write, tmp_path):
    other = safetensors.torch.save({"weight": torch.ones(2)}, {"format": "pt"})
    for content in (pickle.dumps(Trap(tmp_path / "sprung")), other, b"context\tresponse\n"):
        with pytest.raises(InputError, match="foreign is not a file saved by phsic-torch"):
            load(write("foreign", content))
    assert not (tmp_path / "sprung").exists()
    with pytest.raises(InputError, match="absent: No such file"):
        load(tmp_path / "absent")


def test_only_our_kinds_are_saved(tmp_path):
    with pytest.raises(TypeError, match="got dict"):
        save({}, tmp_path / "a")
    assert not list(tmp_path.iterdir())


@settings(quick, max_examples=25)
@given(data=st.data())
def test_damaged_bytes_are_refused(write, saved, data):
    content = data.draw(damaged([saved]).filter(lambda content: content != saved))
    with pytest.raises(InputError):
        load(write("a", content))


@settings(quick, max_examples=40)
@given(random=st.randoms(use_true_random=True))
def test_an_altered_state_with_a_right_checksum_loads_or_is_refused(write, saved, random):
    kind, state = saving.read_state(write("a", saved))
    try:
        model = load(write("state", resealed(kind, mutated(state, random))))
    except InputError as error:
        assert re.search(r"state (cannot be loaded: |is damaged)", str(error))
    else:
        assert saving.kind_of(model) == kind


SAVER = """
import sys
from phsic_torch import StreamingPMI, save
model = StreamingPMI(memory="16MB")
while True:
    model.update(["a"], ["b"])
    save(model, sys.argv[1])
"""


def test_a_kill_during_a_save_leaves_a_file_that_loads(tmp_path):
    path = tmp_path / "counts.phsic"
    with subprocess.Popen([sys.executable, "-c", SAVER, path]) as saver:
        while saver.poll() is None and not (path.exists() and any(tmp_path.glob(".*.tmp"))):
            time.sleep(0.001)
        saver.kill()
    assert load(path).summary()["pairs"] >= 1
