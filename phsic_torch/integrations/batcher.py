"""Requests that arrive while the model is busy are answered together, in its next call."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch.nn.modules.module import register_module_forward_pre_hook

_SIZE_AT_ONCE = 1024


class Batcher:
    """Runs `work` on lists of items, one list at a time and off the event loop.

    It never waits for a list to fill, so a lone request loses no time. Work whose callers are
    all cancelled is dropped, at once if it waits, and at the next layer if a network has it.
    """

    def __init__(self, work: Callable[[list[Any]], Sequence[Any]]) -> None:
        self._work = work
        self._queue: dict[asyncio.Future[Any], tuple[Any, int]] = {}  # each item, and its size
        self._worker: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._queue)

    async def submit(self, item: Any, size: int) -> Any:
        """The result for one item, whose work is that of about `size` short texts."""
        answer = asyncio.get_running_loop().create_future()
        self._queue[answer] = item, size
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain())
        try:
            return await answer
        finally:
            self._queue.pop(answer, None)

    async def _drain(self) -> None:
        while self._queue:
            batch, total = {}, 0
            while self._queue and total < _SIZE_AT_ONCE:
                answer = next(iter(self._queue))
                batch[answer], size = self._queue.pop(answer)
                total += size
            await self._answer(batch)

    async def _answer(self, batch: dict[asyncio.Future[Any], Any]) -> None:
        try:
            results = await asyncio.to_thread(self._while_wanted, batch)
        except Exception as error:
            for answer, item in batch.items():
                if answer.done():
                    continue
                if len(batch) == 1:
                    answer.set_exception(error)
                else:  # one by one, so that a bad request fails alone
                    await self._answer({answer: item})
            return
        for answer, result in zip(batch, results, strict=True):
            if not answer.done():
                answer.set_result(result)

    def _while_wanted(self, batch: dict[asyncio.Future[Any], Any]) -> Sequence[Any]:
        thread = threading.get_ident()

        def stop_if_unwanted(*_: Any) -> None:
            if threading.get_ident() == thread and all(answer.done() for answer in batch):
                raise ConnectionAbortedError("nobody waits for this work")

        with register_module_forward_pre_hook(stop_if_unwanted):
            return self._work(list(batch.values()))
