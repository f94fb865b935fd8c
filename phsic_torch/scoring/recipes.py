"""The kernels that KernelPMI uses for what the user chose, or left open."""

from torch import Tensor

from phsic_kernels.encoders.base import Encoder, Side
from phsic_kernels.encoders.hashed import HashedNgrams
from phsic_kernels.encoders.sentence import SentenceEncoder, default_encoder
from phsic_kernels.kernels.base import Kernel, VectorKernel
from phsic_kernels.kernels.gaussian import Gaussian
from phsic_kernels.kernels.linear import Cosine
from phsic_torch.data.pairs import Batch
from phsic_torch.scoring.scorer import Choice
from phsic_torch.scoring.space import SIDES, Recipe

_LANDMARKS = 2048
_BANDWIDTH_SCALE = 0.75
_LEXICAL_WIDTH = 1024


def kernel_pmi_recipes(
    choices: dict[Side, Choice],
    first: Batch,
    lexical_weight: float | None,
    cosine_weight: float | None,
) -> dict[Side, Recipe]:
    is_text = {s: not isinstance(values, Tensor) for s, values in zip(SIDES, first, strict=True)}
    if lexical_weight and not any(is_text.values()):
        raise ValueError("lexical_weight needs texts, but both sides are vectors")
    mains = {side: _main_kernel(choices[side], is_text[side]) for side in SIDES}
    comparable = _are_comparable(mains, first)
    if cosine_weight and not comparable:
        raise ValueError("cosine_weight needs both sides to share an encoder, or a vector width")
    # Under another kernel, given vectors need not be embeddings, whose angles mean something.
    expects_angles = is_text["x"] or all(
        not isinstance(choice, Kernel) or isinstance(choice, Cosine) for choice in choices.values()
    )
    has_cosine = comparable and expects_angles if cosine_weight is None else cosine_weight > 0

    recipes = {}
    for side, main in mains.items():
        kernels, lexical, plain = [main], None, None
        by_default = not isinstance(choices[side], Kernel | HashedNgrams)
        if is_text[side] and (by_default if lexical_weight is None else lexical_weight):
            lexical = len(kernels)
            kernels.append(Cosine(HashedNgrams(_LEXICAL_WIDTH, chars=())))
        if has_cosine and isinstance(main, Cosine):
            plain = 0
        elif has_cosine:
            plain = len(kernels)
            kernels.append(Cosine(_plain_encoder(main)))
        recipes[side] = Recipe(kernels, lexical, plain)
    return recipes


def _main_kernel(choice: Choice, is_text: bool) -> Kernel:
    if isinstance(choice, Kernel):
        return choice._for_text() if is_text else choice
    if isinstance(choice, HashedNgrams):
        return Cosine(choice)
    if is_text and (choice is None or isinstance(choice, SentenceEncoder)):
        choice = (choice or default_encoder())._variant(inner_layer=True)
    return Gaussian(choice, bandwidth_scale=_BANDWIDTH_SCALE, rank=_LANDMARKS)


def _plain_encoder(kernel: Kernel) -> Encoder | None:
    encoder = kernel._terms()[0][1].encoder
    if isinstance(encoder, SentenceEncoder) and not isinstance(kernel, Cosine):
        return encoder._variant(inner_layer=False)
    return encoder


def _are_comparable(mains: dict[Side, Kernel], first: Batch) -> bool:
    """Whether x and y lie in one vector space."""
    if not all(isinstance(main._terms()[0][1], VectorKernel) for main in mains.values()):
        return False
    x, y = first
    if isinstance(x, Tensor) or isinstance(y, Tensor):
        return isinstance(x, Tensor) and isinstance(y, Tensor) and x.shape[1] == y.shape[1] > 1
    encoder_x, encoder_y = map(_plain_encoder, mains.values())
    return bool(encoder_x and encoder_y and encoder_x._same_as(encoder_y))
