"""Requests that arrive while the model is busy are answered together, in its next call."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_TEXTS_AT_ONCE = 1024


class _Waiting(NamedTuple):
    item: Any
    texts: int
    answer: "asyncio.Future[Any]"


class Batcher:
    """Runs `work` on lists of items, one list at a time and off the event loop.

    It never waits for a list to fill, so a lone request loses no time.
    """

    def __init__(self, work: Callable[[list[Any]], Sequence[Any]]) -> None:
        self._work = work
        self._queue: deque[_Waiting] = deque()
        self._worker: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._queue)

    async def submit(self, item: Any, texts: int) -> Any:
        """The result for one item, whose size is so many `texts`."""
        answer = asyncio.get_running_loop().create_future()
        self._queue.append(_Waiting(item, texts, answer))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain())
        return await answer

    async def _drain(self) -> None:
        while self._queue:
            batch, texts = [], 0
            while self._queue and texts < _TEXTS_AT_ONCE:
                batch.append(self._queue.popleft())
                texts += batch[-1].texts
            await self._answer(batch)

    async def _answer(self, batch: list[_Waiting]) -> None:
        try:
            results = await asyncio.to_thread(self._work, [waiting.item for waiting in batch])
        except Exception as error:
            if len(batch) > 1:  # one by one, so that a bad request fails alone
                for waiting in batch:
                    await self._answer([waiting])
            elif not batch[0].answer.done():
                batch[0].answer.set_exception(error)
            return
        for waiting, result in zip(batch, results, strict=True):
            if not waiting.answer.done():
                waiting.answer.set_result(result)
