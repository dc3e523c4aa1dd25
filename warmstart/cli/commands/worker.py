"""`warmstart worker`: run a worker until it is stopped or fails."""

import asyncio
import logging
import os
import sys
from argparse import Namespace

from warmstart.common.errors import UserError
from warmstart.ranking.model import shared_arrays
from warmstart.schemas.settings import Settings
from warmstart.worker import logs
from warmstart.worker.main import Worker


def run(settings: Settings, options: Namespace) -> None:
    worker = Worker(settings, options.demo)
    logs.configure_logging(settings)
    # Not uvloop: writing to a connection that was just reset raises an error there that terminates aiokafka's tasks.
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    error = loop.run_until_complete(worker.run())
    if isinstance(error, UserError):
        print(f"warmstart: {error}", file=sys.stderr, flush=True)
    elif error:
        logging.getLogger("warmstart.worker").critical("The worker failed. No event is lost.", exc_info=error)
    shared_arrays.release_all()
    # A normal exit would join threads that may be blocked on Redis. Their uncommitted work is replayed later.
    os._exit(2 if isinstance(error, UserError) else int(error is not None))
