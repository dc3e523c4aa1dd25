"""A fetch of records, which an agent receives as one event, and its outcome for the batch consumer."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from aiokafka import ConsumerRecord

from warmstart.worker.kafka.records import DecodedBatch

Result = TypeVar("Result")


class FetchOutcome(NamedTuple):
    """Record counts of a fetch, by outcome. The field names are metric label values."""

    applied: int
    ignored: int
    dead_letter: int


class Fetch:
    """A batch of records. The batch consumer awaits `outcome` before it checkpoints their offsets."""

    def __init__(self, records: list[ConsumerRecord], executor: Executor) -> None:
        self.records = records
        self._executor = executor
        self._loop = asyncio.get_running_loop()
        self.outcome: asyncio.Future[FetchOutcome] = self._loop.create_future()

    async def run_step(self, step: Callable[..., Result], *arguments: Any, is_blocking: bool = True) -> Result:
        """Return `step(*arguments)`, run on the agent's thread if `is_blocking` and on the event loop otherwise."""
        return await self._loop.run_in_executor(self._executor, step, *arguments) if is_blocking else step(*arguments)

    def acknowledge(self, decoded: DecodedBatch[Any]) -> None:
        """Report that the events of `decoded` are stored in Redis and its dead letters in Kafka."""
        applied_count = len(set(map(id, decoded.records)))
        dead_letter_count = len(decoded.dead_letters)
        if not self.outcome.cancelled():
            self.outcome.set_result(
                FetchOutcome(applied_count, len(self.records) - applied_count - dead_letter_count, dead_letter_count)
            )

    @contextmanager
    def forward_errors(self) -> Iterator[None]:
        """Pass any exception to the batch consumer, which replays the records.

        Faust itself would log the exception and skip them.
        """
        try:
            yield
        except Exception as error:
            if not self.outcome.cancelled():
                self.outcome.set_exception(error)
