"""The two Faust agents. Each receives whole fetches, which it decodes, applies and dead-letters."""

from faust import StreamT

from warmstart.worker.ingest.item_processor import ItemProcessor
from warmstart.worker.ingest.rating_processor import RatingProcessor
from warmstart.worker.kafka.faust_app import FetchingApp
from warmstart.worker.kafka.fetch import Fetch
from warmstart.worker.recovery.dead_letter_records import DeadLetterRecords


def register_agents(
    app: FetchingApp, ratings: RatingProcessor, items: ItemProcessor, dead_letter_records: DeadLetterRecords
) -> None:
    @app.agent(app.topic(*ratings.topics, acks=False))
    async def apply_ratings(fetches: StreamT[Fetch]) -> None:
        """Merge ratings into histories, and write their users' lists."""
        async for fetch in fetches:
            with fetch.forward_errors():
                decoded = await fetch.run_step(ratings.decode_batch, fetch.records, is_blocking=ratings.has_sources)
                applied = await fetch.run_step(ratings.apply_batch, decoded)
                if applied.dead_letters:
                    await fetch.run_step(dead_letter_records.send_dead_letters, applied.dead_letters)
                fetch.acknowledge(applied)

    @app.agent(app.topic(*items.topics, acks=False))
    async def apply_items(fetches: StreamT[Fetch]) -> None:
        """Merge items into the catalogue, from which lists are then rewritten."""
        async for fetch in fetches:
            with fetch.forward_errors():
                decoded = await fetch.run_step(items.decode_batch, fetch.records)
                applied = await fetch.run_step(items.apply_batch, decoded)
                if applied.dead_letters:
                    await fetch.run_step(dead_letter_records.send_dead_letters, applied.dead_letters)
                fetch.acknowledge(applied)
