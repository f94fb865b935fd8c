"""Stand-ins for training rows, since a text can be found again from its vector."""

import torch
import xxhash
from torch import Tensor
from torch.nn.functional import normalize

from phsic_kernels.devices import precise_products

_LEAST_WIDTH = 48  # narrower rows lie so close together that any point is like one of them
_GROUP = 5
_APART = 0.3  # of the mean squared distance: nearer rows may be one text in other words
_CROWDED, _SAME = 0.93, 0.999  # cosines
_NOISE = 0.3  # of the rows' spread
_SEEDING = 8  # groups: so few that rounding on another device seldom changes one


def are_embeddings(rows: Tensor, encoder: object) -> bool:
    """Whether rows stand for texts. Given ones do if they have length 1, as a table's do not."""
    if rows.shape[-1] < _LEAST_WIDTH:
        return False
    return encoder is not None or bool((rows.norm(dim=-1).median() - 1).abs() < 0.01)


def blended(landmarks: Tensor, sample: Tensor) -> Tensor:
    """Each landmark's mean with the nearest four that are unlike it and unlike each other.

    A landmark stays if it is already the centre of five rows of the sample, and like none of them.
    """
    sample = normalize(sample)
    cosines = precise_products(sample, normalize(landmarks))
    members = torch.bincount(cosines.argmax(dim=1), minlength=len(landmarks))
    is_safe = (members >= _GROUP) & (cosines.amax(dim=0) <= _CROWDED)

    rows = landmarks - landmarks.mean(dim=0)
    products, squares = precise_products(rows, rows), rows.square().sum(dim=1)
    distances = (squares + squares[:, None] - 2 * products).fill_diagonal_(0)
    passed_over = distances.max() * (distances <= _APART * distances.mean())
    group, costs = [], distances + passed_over
    for _ in range(_GROUP - 1):
        group.append(costs.argmin(dim=1))
        costs += passed_over[group[-1]]
    means = sum((landmarks[each] for each in group), landmarks) / _GROUP

    # A mean can fall on yet another text, or on the mean of the same five. It is pushed aside.
    units = normalize(means)
    is_crowded = precise_products(units, sample).amax(dim=1) > _CROWDED
    is_crowded |= precise_products(units, units).tril_(-1).amax(dim=1) > _SAME
    noise = normalize(_secret_noise(means, torch.stack(group)[:, :_SEEDING]))
    means += _NOISE * squares.mean().sqrt() * noise * is_crowded[:, None]
    return landmarks.where(is_safe[:, None], means)


def lookalikes(rows: Tensor) -> Tensor:
    """As many rows with about the same mean and covariance, each a random mix of them all."""
    mean, noise = rows.mean(dim=0), _secret_noise(rows.new_empty(len(rows), len(rows)), rows)
    mixes: Tensor = torch.linalg.qr(noise).Q @ (rows - mean)
    return mixes - mixes.mean(dim=0) + mean


def _secret_noise(like: Tensor, secret: Tensor) -> Tensor:
    """Equal for equal models, yet not to be undone: its seed is something that no file holds."""
    seed = xxhash.xxh3_64_intdigest(secret.numpy(force=True).tobytes())
    noise = torch.empty_like(like, device="cpu")
    return noise.normal_(generator=torch.Generator().manual_seed(seed)).to(like.device)
