"""The export list of `phsic_torch`. Every name here is a promise to users."""

from phsic_kernels.encoders.base import Encoder
from phsic_kernels.encoders.hashed import HashedNgrams
from phsic_kernels.encoders.sentence import SentenceEncoder
from phsic_kernels.encoders.word_vectors import WordVectors
from phsic_kernels.kernels.base import Kernel
from phsic_kernels.kernels.custom import CustomKernel
from phsic_kernels.kernels.delta import Delta
from phsic_kernels.kernels.linear import Cosine, Linear
from phsic_kernels.kernels.stationary import Gaussian, Laplacian
from phsic_streaming.exploring import Contrast, WordFrequency
from phsic_streaming.health import CountHealth
from phsic_streaming.measures import PairCounts
from phsic_streaming.queries import Associate, MutualInformation, WordPair
from phsic_torch.counting.phrases import Phrase, Phrases
from phsic_torch.counting.streaming_pmi import StreamingPMI
from phsic_torch.counting.vectors import CountedVectors, SimilarWord
from phsic_torch.errors import InputError
from phsic_torch.evaluation import evaluate
from phsic_torch.filter import FilterResult, filter_pairs
from phsic_torch.io import (
    CandidateFile,
    ConversationFile,
    PairFile,
    TextFile,
    read_candidates,
    read_conllu,
    read_conversations,
    read_pairs,
    read_texts,
)
from phsic_torch.judging.replies.reranker import Reranker
from phsic_torch.judging.translations.scorer import TranslationScorer
from phsic_torch.plots.counts import plot_associates, plot_comparison, plot_network
from phsic_torch.plots.scores import plot_heatmap, plot_separation, plot_spectrum
from phsic_torch.results import Table
from phsic_torch.sample import sample_path
from phsic_torch.saving import load, save
from phsic_torch.scoring.diagnostics import Explanation
from phsic_torch.scoring.index import Index
from phsic_torch.scoring.kernel_pmi import KernelPMI
from phsic_torch.scoring.loss import hsic
from phsic_torch.scoring.phsic import PHSIC

__all__ = [
    "PHSIC",
    "Associate",
    "CandidateFile",
    "Contrast",
    "ConversationFile",
    "Cosine",
    "CountHealth",
    "CountedVectors",
    "CustomKernel",
    "Delta",
    "Encoder",
    "Explanation",
    "FilterResult",
    "Gaussian",
    "HashedNgrams",
    "Index",
    "InputError",
    "Kernel",
    "KernelPMI",
    "Laplacian",
    "Linear",
    "MutualInformation",
    "PairCounts",
    "PairFile",
    "Phrase",
    "Phrases",
    "Reranker",
    "SentenceEncoder",
    "SimilarWord",
    "StreamingPMI",
    "Table",
    "TextFile",
    "TranslationScorer",
    "WordFrequency",
    "WordPair",
    "WordVectors",
    "evaluate",
    "filter_pairs",
    "hsic",
    "load",
    "plot_associates",
    "plot_comparison",
    "plot_heatmap",
    "plot_network",
    "plot_separation",
    "plot_spectrum",
    "read_candidates",
    "read_conllu",
    "read_conversations",
    "read_pairs",
    "read_texts",
    "sample_path",
    "save",
]
