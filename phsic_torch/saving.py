"""One versioned file of safetensors plus JSON. docs/saved-format.md describes it."""

import json
import math
import os
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
import xxhash

from phsic_kernels.devices import DeviceLike, in_plain_mode, resolve_device
from phsic_torch.errors import InputError
from phsic_torch.io import PathLike, atomic_write

VERSION = 1
KINDS = {
    "phsic": ("phsic_torch.scoring.scorer", "PHSIC"),
    "kernel-pmi": ("phsic_torch.scoring.scorer", "KernelPMI"),
    "index": ("phsic_torch.scoring.index", "Index"),
    "streaming-pmi": ("phsic_torch.counting.streaming_pmi", "StreamingPMI"),
    "reranker": ("phsic_torch.judging.replies.reranker", "Reranker"),
    "reranker-index": ("phsic_torch.judging.replies.search", "RerankerIndex"),
    "translations": ("phsic_torch.judging.translations.scorer", "TranslationScorer"),
    "phrases": ("phsic_torch.counting.phrases", "Phrases"),
    "counted-vectors": ("phsic_torch.counting.vectors", "CountedVectors"),
}

_METADATA_KEY = "phsic-torch"
_TENSOR = "$tensor"
_COMPACT = "compact-"  # before the kind, so that a reader of full files alone refuses the file
_ROUNDED = "$rounded"
_MAX_EMPTY_EXTENT = 2**22
_BLANK_CHECKSUM = "0" * 32
_OPENING = b'{"__metadata__":{"%s":"' % _METADATA_KEY.encode()
_START = 8 + len(_OPENING + rb"{\"checksum\":\"")  # of the checksum, whose key is sorted first
_END = _START + len(_BLANK_CHECKSUM)


@in_plain_mode
def save(model: Any, path: PathLike, *, compact: bool = False) -> None:
    """Write a model to one file. Equal models give equal bytes, and a failure changes no file.

    Args:
        model: A fitted scorer, an index or a counter.
        path: The file to write.
        compact: Keep only what a scorer needs to score, rank, index and give percentiles. The
            file is far smaller, and the model in it cannot be trained further.

    Example:
        >>> from phsic_torch import PHSIC, HashedNgrams, save
        >>> xs, ys = ["Tea?", "Coffee?", "Where?"], ["Yes, green.", "Yes, black.", "In Paris."]
        >>> model = PHSIC(HashedNgrams(256)).fit(xs, ys)
        >>> save(model, "model.phsic")
    """
    kind = kind_of(model)
    if compact and kind not in ("phsic", "kernel-pmi", "reranker"):
        raise ValueError(
            f"only a scorer has a compact form: save this {type(model).__name__} "
            "without `compact=True`"
        )
    state = model.to_state(compact=True) if compact else model.to_state()
    data = _serialised(_COMPACT + kind if compact or "compacted" in state else kind, state)
    with atomic_write(path, compress=False) as file:
        if file.isatty():
            raise ValueError("a saved file is binary and is not written to a terminal")
        file.write(data[:_START])
        file.write(_checksum(data))
        file.write(memoryview(data)[_END:])


@in_plain_mode
def load(
    path: PathLike,
    *,
    device: DeviceLike = None,
    encoder: Any = None,
    similarity: Any = None,
    cache: PathLike | None = None,
) -> Any:
    """Read what `save` wrote. No code from the file is run.

    Args:
        path: The file.
        device: Where the model is to live: "cpu" (the default) or "cuda".
        encoder: The function that the model was fitted with, which a file cannot hold, or the
            new place of its sentence model or word vectors. For several, a pair or a dict by name.
        similarity: Likewise, the function of a `CustomKernel`.
        cache: The folder of the embedding cache.

    Returns:
        The scorer, index or counter.

    Example:
        >>> from phsic_torch import PHSIC, Linear, load, save
        >>> save(PHSIC(Linear()).fit([1.0, 2.0, 3.0], [2.0, 4.0, 6.0]), "model.phsic")
        >>> load("model.phsic").n_pairs
        3
    """
    resolved = resolve_device(device)
    kind, state = read_state(path)
    module, class_name = KINDS[kind.removeprefix(_COMPACT)]
    restore = getattr(import_module(module), class_name).from_state
    try:
        return restore(state, resolved, encoder=encoder, similarity=similarity, cache=cache)
    except Exception as error:  # whatever a state makes go wrong is a fault of the file
        worded = isinstance(error, ValueError | ImportError | OSError)
        problem = str(error) if worded else f"{type(error).__name__}: {error}"
        raise InputError(f"{_name_of(path)} cannot be loaded: {problem}") from error


def is_saved(path: PathLike) -> bool:
    """Whether it is a file that begins as ours do. A pipe is not read."""
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return file.read(8 + len(_OPENING))[8:] == _OPENING


def _name_of(path: PathLike) -> str:
    return "standard input" if os.fspath(path) == "-" else os.fspath(path)


def kind_of(model: Any) -> str:
    kinds = {place: kind for kind, place in KINDS.items()}
    for base in type(model).__mro__:
        if kind := kinds.get((base.__module__, base.__name__)):
            return kind
    names = ", ".join(name for _, name in KINDS.values())
    raise TypeError(f"model must be one of {names}, got {type(model).__name__}")


def rounded(matrix: torch.Tensor) -> dict[str, Any]:
    """For a compact state: a matrix in 16 bits a number, which is read back as float32.

    Whole steps of each row's own size are several times as exact as float16, and cannot overflow.
    """
    rows = matrix.detach().double()
    steps = (rows.abs().amax(dim=1, keepdim=True) / 32767).float().clamp(min=1e-37)
    return {_ROUNDED: (rows / steps).round().to(torch.int16), "steps": steps}


def unrounded(state: dict[str, Any]) -> torch.Tensor:
    rows: torch.Tensor = state[_ROUNDED].float()
    steps: torch.Tensor = state["steps"]
    return rows * steps.view(len(rows), 1)


def read_state(path: PathLike) -> tuple[str, dict[str, Any]]:
    """The kind and the state in a file that is whole, ours, and of a version that we know."""
    name, is_piped = _name_of(path), os.fspath(path) == "-"
    try:
        with nullcontext(sys.stdin.buffer) if is_piped else Path(path).open("rb") as file:
            data = _read_own(name, file)
    except OSError as error:
        raise InputError(f"{name}: {error.strerror or error}") from None
    try:
        description = _checked_description(name, data)
        tensors = safetensors.torch.load(data)
        for key, tensor in tensors.items():
            # An empty tensor takes no bytes, whatever its other dimensions claim.
            if math.prod(filter(None, tensor.shape)) > max(len(data), _MAX_EMPTY_EXTENT):
                raise InputError(f"{name} is damaged: {key} has shape {tuple(tensor.shape)}")
            if not tensor.numel():  # safetensors puts it on the caller's default device
                tensors[key] = tensor.new_empty(tensor.shape, device="cpu")
        return description["kind"], _with_tensors(description["state"], tensors)
    except InputError:
        raise
    except Exception as error:  # safetensors and torch each have errors of their own
        raise InputError(f"{name} is damaged ({type(error).__name__}: {error})") from error


def _serialised(kind: str, state: dict[str, Any]) -> bytes:
    tensors: dict[str, torch.Tensor] = {}
    description = {
        "checksum": _BLANK_CHECKSUM,
        "kind": kind,
        "state": _without_tensors(state, "state", tensors),
        "version": VERSION,
    }
    text = json.dumps(description, sort_keys=True, separators=(",", ":"))
    return safetensors.torch.save(tensors, {_METADATA_KEY: text})


def _without_tensors(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        if name in tensors:
            raise ValueError(f"two tensors of the state are both named {name}")
        tensor = value.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        shared = any(other.untyped_storage().data_ptr() == storage for other in tensors.values())
        tensors[name] = tensor.clone() if shared else tensor
        return {_TENSOR: name}
    if isinstance(value, dict):
        if not all(isinstance(key, str) and key != _TENSOR for key in value):
            raise TypeError(f"the keys of {name} must be strings other than {_TENSOR!r}")
        return {key: _without_tensors(v, f"{name}.{key}", tensors) for key, v in value.items()}
    if isinstance(value, list | tuple):
        return [_without_tensors(v, f"{name}.{index}", tensors) for index, v in enumerate(value)]
    return value


def _with_tensors(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, dict):
        if _TENSOR in value:
            return tensors.pop(value[_TENSOR])  # once each, or a small file could fill the memory
        entries = {key: _with_tensors(child, tensors) for key, child in value.items()}
        return unrounded(entries) if _ROUNDED in entries else entries
    if isinstance(value, list):
        return [_with_tensors(child, tensors) for child in value]
    return value


def _read_own(name: str, file: BinaryIO) -> bytes:
    """The whole file, unless its first bytes show that it is not ours."""
    start = file.read(8 + len(_OPENING))
    if not start:
        raise InputError(f"{name} is empty, not a file saved by phsic-torch")
    if len(start) <= 8 or not _OPENING.startswith(start[8:]):
        raise InputError(f"{name} is not a file saved by phsic-torch")
    if file.seekable():
        file.seek(-len(start), os.SEEK_CUR)
        return file.read()
    return start + file.read()


def _checked_description(name: str, data: bytes) -> dict[str, Any]:
    header_end = 8 + int.from_bytes(data[:8], "little")
    if header_end > len(data):
        raise InputError(f"{name} is cut off: it ends inside its header. Copy or save it again")
    header = json.loads(data[8:header_end])
    description: dict[str, Any] = json.loads(header.pop("__metadata__")[_METADATA_KEY])
    version = description["version"]
    if type(version) is not int or version < 1:
        raise InputError(f"{name} is damaged: its format version is {version!r}")
    if version > VERSION:
        raise InputError(
            f"{name} has format version {version}, and this phsic-torch reads up to {VERSION}. "
            "Install a newer phsic-torch"
        )
    size = header_end + max((entry["data_offsets"][1] for entry in header.values()), default=0)
    if len(data) < size:
        raise InputError(
            f"{name} is cut off: it has {len(data):,} of {size:,} bytes. Copy or save it again"
        )
    if data[_START:_END] != _checksum(data):
        raise InputError(f"{name} was altered or damaged: its checksum does not match")
    if description["kind"].removeprefix(_COMPACT) not in KINDS:
        raise InputError(
            f"{name} holds a {description['kind']!r}, which this phsic-torch does not know. "
            "Install a newer phsic-torch"
        )
    return description


def _checksum(data: bytes) -> bytes:
    """The hash of every byte but the checksum's own."""
    digest = xxhash.xxh3_128(data[:_START])
    digest.update(memoryview(data)[_END:])
    return digest.hexdigest().encode()
