"""The export list of `phsic_torch`. Every name here is a promise to users.

`X as X` is how type checkers are told of an export.
"""

from phsic_kernels.encoders.base import Encoder as Encoder
from phsic_kernels.encoders.hashed import HashedNgrams as HashedNgrams
from phsic_kernels.encoders.sentence import SentenceEncoder as SentenceEncoder
from phsic_kernels.encoders.static import StaticEncoder as StaticEncoder
from phsic_kernels.encoders.word_vectors import WordVectors as WordVectors
from phsic_kernels.kernels.base import CustomKernel as CustomKernel
from phsic_kernels.kernels.base import Kernel as Kernel
from phsic_kernels.kernels.delta import Delta as Delta
from phsic_kernels.kernels.linear import Cosine as Cosine
from phsic_kernels.kernels.linear import Linear as Linear
from phsic_kernels.kernels.stationary import Gaussian as Gaussian
from phsic_kernels.kernels.stationary import Laplacian as Laplacian
from phsic_streaming.exploring import Contrast as Contrast
from phsic_streaming.exploring import WordFrequency as WordFrequency
from phsic_streaming.health import CountHealth as CountHealth
from phsic_streaming.measures import PairCounts as PairCounts
from phsic_streaming.queries import Associate as Associate
from phsic_streaming.queries import MutualInformation as MutualInformation
from phsic_streaming.queries import WordPair as WordPair
from phsic_torch.counting.phrases import Phrase as Phrase
from phsic_torch.counting.phrases import Phrases as Phrases
from phsic_torch.counting.streaming_pmi import StreamingPMI as StreamingPMI
from phsic_torch.counting.vectors import CountedVectors as CountedVectors
from phsic_torch.counting.vectors import SimilarWord as SimilarWord
from phsic_torch.errors import InputError as InputError
from phsic_torch.evaluation import evaluate as evaluate
from phsic_torch.filter import FilterResult as FilterResult
from phsic_torch.filter import filter_pairs as filter_pairs
from phsic_torch.io import CandidateFile as CandidateFile
from phsic_torch.io import ConversationFile as ConversationFile
from phsic_torch.io import PairFile as PairFile
from phsic_torch.io import TextFile as TextFile
from phsic_torch.io import read_candidates as read_candidates
from phsic_torch.io import read_conllu as read_conllu
from phsic_torch.io import read_conversations as read_conversations
from phsic_torch.io import read_pairs as read_pairs
from phsic_torch.io import read_texts as read_texts
from phsic_torch.judging.replies.reranker import Reranker as Reranker
from phsic_torch.judging.translations.scorer import TranslationScorer as TranslationScorer
from phsic_torch.plots.counts import plot_associates as plot_associates
from phsic_torch.plots.counts import plot_comparison as plot_comparison
from phsic_torch.plots.counts import plot_network as plot_network
from phsic_torch.plots.scores import plot_heatmap as plot_heatmap
from phsic_torch.plots.scores import plot_separation as plot_separation
from phsic_torch.plots.scores import plot_spectrum as plot_spectrum
from phsic_torch.results import Table as Table
from phsic_torch.saving import load as load
from phsic_torch.saving import save as save
from phsic_torch.scoring.diagnostics import Explanation as Explanation
from phsic_torch.scoring.index import Index as Index
from phsic_torch.scoring.loss import hsic as hsic
from phsic_torch.scoring.scorer import PHSIC as PHSIC
from phsic_torch.scoring.scorer import KernelPMI as KernelPMI
