"""The responses of an index: each distinct one's vector, text and ids."""

import itertools
from typing import Any

import torch
from torch import Tensor

from phsic_kernels.checks import saved_floats
from phsic_kernels.inputs import Values
from phsic_torch.scoring.form import Form
from phsic_torch.scoring.tally import Tally

_UNSCORABLE = -1


class Responses:
    """An id counts every response added. Copies of a text share a row, and so tie exactly."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._buffer = torch.zeros(0, width, device=device)
        self.count = 0
        self.ids: list[list[int]] = []  # for each row
        self.texts: list[str | None] = []  # for each row; None for a given vector
        self._rows: dict[str, int] = {}

    @property
    def vectors(self) -> Tensor:
        return self._buffer[: len(self.ids)]

    def extend(self, column: Any, form: Form, tally: Tally) -> None:
        """Add all of the column, or on an error none of it."""
        added: list[str | None] = []
        usable: list[bool] = []
        new_texts: set[str] = set()
        filled = len(self.ids)
        for values, vectors, is_usable in form.column_batches(column, "y", tally):
            texts, flags = _texts_of(values), is_usable.tolist()
            fresh = []
            for place, (text, flag) in enumerate(zip(texts, flags, strict=True)):
                if flag and text not in self._rows and text not in new_texts:
                    fresh.append(place)
                    new_texts.update([] if text is None else [text])
            self._write(filled, vectors[fresh])
            filled += len(fresh)
            added += texts
            usable += flags
        for text, flag in zip(added, usable, strict=True):
            if flag:
                self._enter(text)
            self.count += 1

    def _write(self, start: int, vectors: Tensor) -> None:
        stop = start + len(vectors)
        if stop > len(self._buffer):
            grown = self._buffer.new_empty(stop + stop // 2, self._buffer.shape[1])
            grown[:start] = self._buffer[:start]
            self._buffer = grown
        self._buffer[start:stop] = vectors

    def _enter(self, text: str | None) -> None:
        row = len(self.ids) if text is None else self._rows.setdefault(text, len(self.ids))
        if row == len(self.ids):
            self.texts.append(text)
            self.ids.append([self.count])
        else:
            self.ids[row].append(self.count)

    def to_state(self) -> dict[str, Tensor]:
        rows = [_UNSCORABLE] * self.count
        for row, ids in enumerate(self.ids):
            for response in ids:
                rows[response] = row
        encoded = [(text or "").encode(errors="surrogatepass") for text in self.texts]
        return {
            "vectors": self.vectors,
            "rows": torch.tensor(rows, dtype=torch.long, device="cpu"),
            "text": torch.frombuffer(bytearray().join([*encoded, b"\n"]), dtype=torch.uint8),
            "text_sizes": torch.tensor(list(map(len, encoded)), dtype=torch.long, device="cpu"),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], width: int, device: torch.device) -> "Responses":
        responses = cls(width, device)
        sizes, text = state["text_sizes"].tolist(), state["text"].cpu().numpy().tobytes()
        responses._buffer = saved_floats("the vectors", state["vectors"], len(sizes), width).float()
        spans = itertools.pairwise([0, *itertools.accumulate(sizes)])
        texts = [text[start:stop].decode(errors="surrogatepass") or None for start, stop in spans]
        for row in state["rows"].tolist():
            if row != _UNSCORABLE:
                responses._enter(texts[row])
            responses.count += 1
        if responses.texts != texts:
            raise ValueError("the responses do not match their vectors")
        return responses


def _texts_of(values: Values) -> list[str | None]:
    return [None] * len(values) if isinstance(values, Tensor) else [*values]
