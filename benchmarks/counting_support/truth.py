"""True pair counts from SciPy, and the accuracy of lists against them."""

import numpy as np
import scipy.sparse

MIN_COUNT = 6


class Truth:
    """Whole-document pairs of white-space tokens, or one-sided windows."""

    def __init__(self, lines, window=None):
        self.ids = {}
        documents = [[self.ids.setdefault(w, len(self.ids)) for w in s.split()] for s in lines]
        words = np.array([word for document in documents for word in document])
        numbers = np.repeat(np.arange(len(documents)), list(map(len, documents)))
        size = len(self.ids)
        if window is None:
            matrix = _counts(numbers, words, (len(documents), size))
            self.joint = matrix.T @ matrix - scipy.sparse.diags_array(matrix.sum(0), dtype=int)
        else:
            self.joint = scipy.sparse.csr_array((size, size), dtype=int)
            for step in range(1, window + 1):
                same = numbers[:-step] == numbers[step:]
                self.joint += _counts(words[:-step][same], words[step:][same], (size, size))
        self.joint = self.joint.tocsr()
        self.joint.eliminate_zeros()
        self.joint.sort_indices()
        self.left, self.right, self.total = self.joint.sum(1), self.joint.sum(0), self.joint.sum()
        pairs = self.joint.tocoo()
        frequent = pairs.data >= MIN_COUNT
        xs, ratios = pairs.row[frequent], (pairs.data / self.right[pairs.col].clip(1))[frequent]
        self._ratios = ratios[np.lexsort((-ratios, xs))]
        self._sizes = np.bincount(xs, minlength=size)

    def accuracy(self, rows, k, slack=0):
        """The lesser of precision and recall. A row is right if it ties the true (k + slack)-th."""
        xs, ys = (np.array([self.ids[row[side]] for row in rows], int) for side in (0, 1))
        counts = self.joint[xs, ys]
        last = self._sizes.cumsum() - self._sizes + np.minimum(self._sizes, k + slack) - 1
        right = (counts >= MIN_COUNT) & (counts / self.right[ys] >= self._ratios[last[xs]])
        return right.sum() / max(len(rows), np.minimum(self._sizes, k).sum())

    def mutual_information(self):
        pairs = self.joint.tocoo()
        ratios = pairs.data / self.left[pairs.row] * self.total / self.right[pairs.col]
        return float((pairs.data * np.log2(ratios)).sum() / self.total)


def _counts(rows, columns, shape):
    return scipy.sparse.csr_array((np.ones(len(rows), int), (rows, columns)), shape)
