"""Shortlists from a faiss inverted file, over responses reduced to the directions that matter."""

import math
from typing import Any

import torch
from torch import Tensor

from phsic_kernels.checks import saved_floats, whole_number
from phsic_kernels.devices import inner_products

_WIDTH, _KMEANS_STEPS = 256, 8
_ROWS_PER_CELL, _TRAINING_ROWS_PER_CELL, _LEAST_PROBED = 256, 48, 32
_RECALL = 0.98  # of the sample queries' ten best; new queries get a little less
_SHORTLIST, _BATCH_ROWS = 200, 4096


class InvertedFile:
    """Responses clustered by how typical queries score them, not by where their vectors point."""

    def __init__(
        self, query_basis: Tensor, response_basis: Tensor, centroids: Tensor, probed: int
    ) -> None:
        import faiss

        self.query_basis, self.response_basis = query_basis, response_basis
        self.centroids, self.probed = centroids, probed
        count, width = centroids.shape
        quantizer = faiss.IndexFlatIP(width)
        quantizer.add(centroids.numpy(force=True))
        storage = faiss.ScalarQuantizer.QT_fp16, faiss.METRIC_INNER_PRODUCT
        self._faiss = faiss.IndexIVFScalarQuantizer(quantizer, width, count, *storage, False)
        self._faiss.is_trained = True  # the cells are given, and float16 needs no training

    @classmethod
    def train(cls, probes: Tensor, vectors: Tensor) -> "InvertedFile":
        """`probes` are the vectors of sample queries."""
        import faiss

        cells = max(1, min(len(vectors) // _ROWS_PER_CELL, round(2 * math.sqrt(len(vectors)))))
        generator = torch.Generator().manual_seed(0)
        rows = torch.randperm(len(vectors), generator=generator, device="cpu")
        sample = vectors[rows[: max(cells * _TRAINING_ROWS_PER_CELL, 4096)]]
        # The scores that the probes give a response are nearly spanned by a few profiles.
        scores = inner_products(sample, probes).double()
        profiles = torch.linalg.eigh(scores.T @ scores).eigenvectors[:, -_WIDTH:]
        response_basis = profiles.T @ probes.double()
        response_basis /= float(scores.norm()) / math.sqrt(len(scores)) or 1.0  # to suit float16
        reduced = inner_products(sample, response_basis.float())
        # Any query's scores are then regressed on those few numbers.
        gram = inner_products(reduced.T, reduced.T).double()
        cross = inner_products(reduced.T, sample.T).double()
        query_basis = (torch.linalg.pinv(gram, rtol=1e-6, hermitian=True) @ cross).float()
        kmeans = faiss.Kmeans(
            reduced.shape[1], cells, niter=_KMEANS_STEPS, min_points_per_centroid=1
        )
        kmeans.train(reduced.numpy(force=True))
        centroids = torch.from_numpy(kmeans.centroids).to(vectors.device)
        # The cells that a search must visit are those it takes to find the probes' best responses.
        best = scores.topk(min(math.ceil(10 * len(sample) / len(vectors)), len(sample)), dim=0)
        places = (centroids @ query_basis @ probes.T).argsort(dim=0, descending=True).argsort(dim=0)
        needed = places.gather(0, _nearest(reduced, centroids)[best.indices]).float() + 1
        probed = max(math.ceil(needed.quantile(_RECALL)), _LEAST_PROBED)
        return cls(query_basis, response_basis.float(), centroids, probed)

    def is_outgrown(self, count: int) -> bool:
        """Whether `count` responses are far more than the cells were made for."""
        trained_for = max(len(self.centroids) * _ROWS_PER_CELL, len(self.centroids) ** 2 // 4)
        # While they are few, the bases are fitted anew each time that their number doubles.
        has_doubled = count.bit_length() > int(self._faiss.ntotal).bit_length()
        return count > 4 * trained_for or (has_doubled and count <= 4096)

    def add(self, vectors: Tensor) -> None:
        from faiss.contrib.ivf_tools import add_preassigned

        for batch in torch.split(vectors, _BATCH_ROWS):
            reduced = inner_products(batch, self.response_basis)
            cells = _nearest(reduced, self.centroids)
            add_preassigned(self._faiss, reduced.numpy(force=True), cells.numpy(force=True))

    def shortlists(self, queries: Tensor, k: int, effort: float) -> Any:
        """For each query the rows worth scoring exactly. faiss pads with -1."""
        import faiss

        parameters = faiss.SearchParametersIVF()
        parameters.nprobe = math.ceil(min(self.probed * effort, len(self.centroids)))
        size = math.ceil(min(max(_SHORTLIST * effort, 4 * k), self._faiss.ntotal))
        reduced = torch.nn.functional.normalize(queries @ self.query_basis.T, dim=1)
        return self._faiss.search(reduced.numpy(force=True), size, params=parameters)[1]

    def to_state(self) -> dict[str, Any]:
        """The lists are not saved: adding the vectors again rebuilds them."""
        bases = {"query_basis": self.query_basis, "response_basis": self.response_basis}
        return bases | {"centroids": self.centroids, "probed": self.probed}

    @classmethod
    def from_state(cls, state: dict[str, Any], width: int) -> "InvertedFile":
        queries = saved_floats("the query basis", state["query_basis"], None, width)
        responses = saved_floats("the response basis", state["response_basis"], *queries.shape)
        centroids = saved_floats("the centroids", state["centroids"], None, len(queries))
        if not centroids.numel():
            raise ValueError("the index has no cells")
        probed = whole_number("probed", state["probed"], 1, 2**31)
        return cls(queries.float(), responses.float(), centroids.float(), probed)


def _nearest(rows: Tensor, centroids: Tensor) -> Tensor:
    return inner_products(rows, centroids, centroids.square().sum(dim=1) / -2).argmax(dim=1)
