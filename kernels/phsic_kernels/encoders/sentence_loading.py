"""Getting a sentence-transformers model of our own: loaded by name, or copied from the user's."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from phsic_kernels.checks import warn

_ORGANISATION = "sentence-transformers/"


def load_revision(name: str, revision: str) -> tuple[Any, str | None]:
    """That revision or, if the hub has dropped it, the latest, which may prove to be the same."""
    if not Path(name).is_absolute():
        with suppress(Exception):
            return _hub_model(name, revision), revision
    return load_model(name)


def load_model(name: str) -> tuple[Any, str | None]:
    """A model from a folder, the local hub cache or else the hub, and its revision on the hub."""
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise OSError(f"the sentence model's folder {name} does not exist")
    try:
        if Path(name).is_dir():
            with _quiet_loading():
                return _model(name, None, local=True), None
        return _hub_model(name, None), _cached_revision(name)
    except Exception as error:  # the hub, its HTTP client and the loaders share no error class
        if "trust_remote_code" in str(error):
            raise OSError(
                f"the sentence model {name!r} comes with code of its own, which is not run unless "
                "you trust it. In Python, pass SentenceTransformer(name, trust_remote_code=True) "
                "in place of the name, to the model and to load(..., encoder=)"
            ) from error
        reason = str(error).strip().partition("\n")[0]
        suspect = "the folder" if Path(name).is_dir() else "the name and the network"
        raise OSError(
            f"cannot load the sentence model {name!r} ({reason}). Check {suspect}, "
            "or use the hashed encoder, which needs no download"
        ) from error


def _hub_model(name: str, revision: str | None) -> Any:
    if _modules_are_known(name, revision):
        with _quiet_loading(), suppress(OSError, ValueError, TypeError):
            return _model(name, revision, local=True)
    try:
        _ask_hub_once()
    except Exception:
        # That organisation's models all list their modules. Another's may be a bare transformer.
        if _repository(name).startswith(_ORGANISATION) or not _cached(
            name, "config.json", revision
        ):
            raise
        warn(
            f"the hub cannot be reached, and the cached copy of {name!r} may lack its pooling and "
            "length settings: connect once, or pass the folder of a whole copy"
        )
        return _model(name, revision, local=True)
    return _model(name, revision, local=False)


def _model(name: str, revision: str | None, *, local: bool) -> Any:
    from sentence_transformers import SentenceTransformer

    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        return SentenceTransformer(name, device="cpu", revision=revision, local_files_only=local)


def _modules_are_known(name: str, revision: str | None) -> bool:
    """`AutoModel` caches only some files, and the loader would put defaults for the others."""
    listing = _cached(name, "modules.json", revision)
    if not isinstance(listing, str):
        return listing is not None  # the hub has said that there is no such file
    return all(
        _cached(name, Path(module["path"], "sentence_bert_config.json").as_posix(), revision)
        for module in json.loads(Path(listing).read_bytes())
        if module["type"].endswith(".Transformer")
    )


def _cached_revision(name: str) -> str | None:
    paths = (_cached(name, file, None) for file in ("modules.json", "config.json"))
    return next((Path(path).parent.name for path in paths if isinstance(path, str)), None)


def _cached(name: str, file: str, revision: str | None) -> object:
    """A path; a marker, if the file is known not to exist; or None, if nothing is known."""
    from huggingface_hub import try_to_load_from_cache

    folder = os.environ.get("SENTENCE_TRANSFORMERS_HOME")
    return try_to_load_from_cache(_repository(name), file, cache_dir=folder, revision=revision)


def _repository(name: str) -> str:
    from sentence_transformers.util import ORIGINAL_TRANSFORMER_MODELS

    is_whole = "/" in name or name.lower() in ORIGINAL_TRANSFORMER_MODELS
    return name if is_whole else _ORGANISATION + name


def _ask_hub_once() -> None:
    """Fail at once with no network; the loader would retry each of its files for a minute."""
    import huggingface_hub

    huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=10)


@contextmanager
def _quiet_loading() -> Iterator[None]:
    from transformers.utils import logging

    bars: Any = logging
    was_shown = bars.is_progress_bar_enabled()
    bars.disable_progress_bar()
    try:
        yield
    finally:
        if was_shown:
            bars.enable_progress_bar()


def private_copy(model: Any) -> Any:
    """A model with its own modules and tokenisers, over the same memory of weights.

    It can be run, hooked, converted and moved without the original noticing.
    """
    copies: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    for weights in model.parameters():
        is_plain = type(weights) is torch.nn.Parameter
        copies[id(weights)] = torch.nn.Parameter(weights.detach(), False) if is_plain else weights
    card = model.model_card_data  # it may hold a trainer, with its data
    copies[id(card)] = type(card)()
    if model.backend != "torch":  # a session of another runtime cannot be copied
        copies |= {id(m.model): m.model for m in model.modules() if hasattr(m, "auto_model")}
    return copy.deepcopy(model, copies)
