"""The options that say which model to load or to build."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import phsic_torch as phsic
from phsic_torch.cli.console import say
from phsic_torch.cli.options import flag, option

if TYPE_CHECKING:
    from phsic_kernels.encoders.base import Side
    from phsic_torch.scoring.scorer import KernelLike, Scorer

    Model = Scorer | phsic.Reranker
    Encoders = dict[Side, phsic.Encoder | None]

KernelName = Literal["linear", "cosine", "gaussian", "laplacian", "delta"]

SCORER_KINDS, INDEX_KINDS = ("reranker", "kernel-pmi", "phsic"), ("index", "reranker-index")
_MADE_BY = {"index": "index", "streaming-pmi": "pmi --save", "phrases": "phrases --save"}
_KERNEL_OPTIONS = ("encoder_y", "kernel", "kernel_y", "bandwidth", "kernel_rank", "kernel_method")
_KERNEL_PMI_OPTIONS = ("ridge", "rank", "lexical_weight", "cosine_weight")
_VECTOR_SUFFIXES = (".txt", ".vec", ".bin", ".gz", ".bz2", ".xz", ".zip")


# Options that --help lists together.
_model = functools.partial(option, rich_help_panel="Model")
_stationary = functools.partial(option, rich_help_panel="Gaussian and Laplacian")
_kernel_pmi = functools.partial(option, rich_help_panel="KernelPMI")
_sentences = functools.partial(option, rich_help_panel="Sentence models")
_word_vectors = functools.partial(option, rich_help_panel="Word vectors")


def load_of_kind(path: str, kinds: Sequence[str], **options: Any) -> Any:
    from phsic_torch.saving import kind_of, load

    if kind_of(loaded := load(path, **options)) not in kinds:
        hint = f": make one with phsic {_MADE_BY[kinds[0]]}" if kinds[0] in _MADE_BY else ""
        raise ValueError(f"{path} is of kind {kind_of(loaded)}, not {' or '.join(kinds)}{hint}")
    return loaded


@dataclass(frozen=True)
class RunOptions:
    device: str = option("NAME", "cpu or cuda.", default="cpu")
    cache: str | None = option("DIR", "Keep sentence embeddings here.", envvar="PHSIC_CACHE")

    encoder_at: str | None = option("PATH", "Where a saved model's encoder has moved to.")

    def load(self, path: str, *kinds: str) -> Any:
        """A saved file of one of these kinds."""
        loaded = load_of_kind(
            path, kinds, device=self.device, encoder=self.encoder_at, cache=self.cache
        )
        say(f"measure: {loaded.kind}")
        return loaded

    def scorer(self, path: str) -> "Model":
        scorer: Model = self.load(path, *SCORER_KINDS)
        return scorer


@dataclass(frozen=True)
class LanguageOptions:
    language_model: bool = flag(
        "--language-model", "A reranker with a language model, which needs no fit.", "Model"
    )
    language_model_name: str | None = _model(
        "NAME", "The same with this model or folder, in place of SmolLM2-135M."
    )

    @property
    def choice(self) -> str | bool:
        """As `Reranker` takes it."""
        return self.language_model_name or self.language_model

    def model(self, run: RunOptions, path: str | None, *kinds: str) -> Any:
        """The saved model, with the language model if one is asked for. That needs no file."""
        if path is None and not self.choice:
            raise ValueError("give a model file, or --language-model to work without one")
        if path is None:
            model = phsic.Reranker(device=run.device, language_model=self.choice)
        elif self.choice:
            model = run.load(path, "reranker").with_language_model(self.language_model_name)
        else:
            model = run.load(path, *kinds)
        if name := getattr(model, "language_model", None):
            say(f"language model: {name}")
            model.score("Ready?", "Yes.")  # so that it loads, or fails, before any request
        return model


@dataclass(frozen=True)
class FitOptions:
    measure: Literal["reranker", "kernel-pmi", "phsic"] | None = _model(
        None,
        "reranker is best for conversations and search. The default is kernel-pmi, but phsic "
        "fit takes reranker for conversations.",
    )
    encoder: str | None = _model(
        "NAME",
        "A sentence model's name or folder, a word vector file, hashed (no download), or static "
        "(the model's word table alone: far faster; static:NAME for another model's). "
        "The default is all-MiniLM-L6-v2, or a multilingual model for other scripts.",
    )
    encoder_y: str | None = _model("NAME", "Another encoder for y.")
    kernel: KernelName | None = _model(None, "Use just this kernel, not the measure's own.")  # noqa: RUF009
    kernel_y: KernelName | None = _model(None, "Another kernel for y.")  # noqa: RUF009
    seed: int = _model("N", "For samples and landmarks. The default is 0.", default=0)
    uncentred: bool = flag("--uncentred", "phsic: do not subtract the means.", "Model")
    bandwidth: str | None = _stationary("B", "A number, median, scott or silverman.")
    kernel_rank: int | None = _stationary("N", "The most features.")
    kernel_method: Literal["landmarks", "icd", "fourier"] | None = _stationary(
        None, "How features are made."
    )
    ridge: float | None = _kernel_pmi("R", "Added to the covariances.")
    rank: int | None = _kernel_pmi("N", "Canonical directions kept.")
    lexical_weight: float | None = _kernel_pmi("W", "Of the kernel on hashed words; 0 for none.")
    cosine_weight: float | None = _kernel_pmi("W", "Of the plain cosine; 0 for none.")
    prompt_x: str | None = _sentences("TEXT", "Put before x.")
    prompt_y: str | None = _sentences("TEXT", "Put before y.")
    keep_end: bool = flag("--keep-end", "Truncate long texts at the start.", "Sentence models")
    precision: Literal["auto", "float32", "bfloat16", "float16"] | None = _sentences(
        None, "16 bits are faster on recent CPUs and on GPUs."
    )
    pooling: Literal["mean", "sum"] | None = _word_vectors(None, "The default is mean.")
    word_limit: int | None = _word_vectors("N", "Read only N words.")

    def scorer(
        self, run: RunOptions, pairs: "phsic.PairFile", language: str | bool = False
    ) -> "Model":
        """An unfitted model of the chosen measure."""
        model = self.scorer_of(
            self.measure or "kernel-pmi", self.encoders(run, pairs), run, language
        )
        say(f"measure: {model.kind}")
        return model

    def scorer_of(
        self, measure: str, encoders: "Encoders", run: RunOptions, language: str | bool = False
    ) -> "Model":
        from phsic_kernels.restoring import VECTOR_KERNELS

        if self.measure in ("phsic", "reranker"):
            self._refuse(_KERNEL_PMI_OPTIONS, "--measure kernel-pmi")
        if self.measure != "phsic":
            self._refuse(("uncentred",), "--measure phsic")
        if measure == "reranker":
            self._refuse(_KERNEL_OPTIONS, "--measure kernel-pmi or phsic")
            return phsic.Reranker(
                encoders["x"], run.device, seed=self.seed, language_model=language
            )
        names = self.kernel, self.kernel_y or self.kernel
        if set(names) == {"delta"}:
            self._refuse(("encoder", "encoder_y"), "a kernel other than delta")
        if not {"gaussian", "laplacian"} & set(names):
            self._refuse(("bandwidth", "kernel_rank", "kernel_method"), "--kernel gaussian")
        x, y = self._kernel(names[0], encoders["x"]), self._kernel(names[1], encoders["y"])
        if y is None and x is not None:  # None would mean "as for x"
            y = VECTOR_KERNELS["cosine" if measure == "phsic" else "gaussian"]()
        if measure == "phsic":
            return phsic.PHSIC(x, y, run.device, centred=not self.uncentred, seed=self.seed)
        settings = {name: getattr(self, name) for name in _KERNEL_PMI_OPTIONS}
        return phsic.KernelPMI(x, y, run.device, seed=self.seed, **settings)

    def encoders(self, run: RunOptions, pairs: "phsic.PairFile") -> "Encoders":
        """A side that holds vectors has none, unless one is named."""
        from phsic_kernels.encoders.sentence import default_encoder
        from phsic_torch.data.columns import texts_in
        from phsic_torch.data.pairs import as_pairs

        name = self.encoder or str(default_encoder(texts=texts_in(as_pairs(pairs).first())).name)
        x: phsic.Encoder | None = self._encoder(name, run)
        y = self._encoder(self.encoder_y, run) if self.encoder_y and self.encoder_y != name else x
        first = next(pairs.batches(1))
        x = x if self.encoder or isinstance(first.xs, list) else None
        y = y if self.encoder or self.encoder_y or isinstance(first.ys, list) else None
        if phsic.SentenceEncoder not in (type(x), type(y)):
            self._refuse(("prompt_x", "prompt_y", "keep_end", "precision"), "a sentence model")
        if phsic.WordVectors not in (type(x), type(y)):
            self._refuse(("pooling", "word_limit"), "a word vector file as --encoder")
        return {"x": x, "y": y}

    def measures_to_compare(self, pairs: "phsic.PairFile") -> list[str]:
        """The chosen one, or all that these options and pairs allow."""
        if self.measure:
            return [self.measure]
        has_kernels = any(name in _KERNEL_OPTIONS for name in self.given)
        return ["phsic", "kernel-pmi", *["reranker"] * (holds_texts(pairs) and not has_kernels)]

    @property
    def suit_a_reranker(self) -> bool:
        kernel_options = {*_KERNEL_OPTIONS, *_KERNEL_PMI_OPTIONS, "uncentred"}
        return self.measure in (None, "reranker") and kernel_options.isdisjoint(self.given)

    @property
    def given(self) -> list[str]:
        """The names of those that differ from their defaults."""
        return [n for n, value in vars(self).items() if value != getattr(FitOptions, n).default]

    @property
    def input_files(self) -> list[str]:
        return [name for name in (self.encoder, self.encoder_y) if name and Path(name).is_file()]

    def _encoder(self, name: str, run: RunOptions) -> "phsic.Encoder":
        from phsic_kernels.encoders.static import named_static

        if name == "hashed":
            return phsic.HashedNgrams()
        if static := named_static(name, run.cache):
            return static
        if Path(name).is_file() or name.lower().endswith(_VECTOR_SUFFIXES):
            return phsic.WordVectors(name, **self._given(pooling="pooling", limit="word_limit"))
        return phsic.SentenceEncoder(
            name,
            keep="end" if self.keep_end else "start",
            cache=run.cache,
            precision=self.precision or ("auto" if self.measure == "reranker" else "float32"),
            **self._given(prompt_x="prompt_x", prompt_y="prompt_y"),
        )

    def _kernel(self, name: str | None, encoder: "phsic.Encoder | None") -> "KernelLike":
        from phsic_kernels.restoring import VECTOR_KERNELS

        if name is None:
            return encoder
        if name == "delta":
            return phsic.Delta()
        if name in ("linear", "cosine"):
            return VECTOR_KERNELS[name](encoder)
        settings = self._given(rank="kernel_rank", method="kernel_method")
        if self.bandwidth is not None:
            settings["bandwidth"] = _number_or_word(self.bandwidth)
        return VECTOR_KERNELS[name](encoder, **settings)

    def _given(self, **options: str) -> dict[str, Any]:
        """Keyword arguments from those of the named options that were given."""
        values = {argument: getattr(self, name) for argument, name in options.items()}
        return {argument: value for argument, value in values.items() if value is not None}

    def _refuse(self, options: tuple[str, ...], needs: str) -> None:
        for name in options:
            if name in self.given:
                raise ValueError(f"--{name.replace('_', '-')} applies only with {needs}")


def _number_or_word(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def holds_texts(pairs: "phsic.PairFile") -> bool:
    return all(isinstance(side, list) for side in next(pairs.labelled_batches(1))[:2])
