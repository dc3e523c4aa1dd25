"""Configures logging as text or JSON, with secrets redacted."""

import logging
import time
from urllib.parse import unquote, urlsplit

import msgspec

from warmstart.schemas.settings import Settings
from warmstart.schemas.times import format_time

_RATE_LIMIT_SECONDS = 10


class RedactingFormatter(logging.Formatter):
    """Formats a record as text or JSON, and replaces passwords and tokens with `***`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._is_json = settings.log_format == "json"
        url_passwords = [urlsplit(url).password or "" for url in (settings.redis, settings.schema_registry or "")]
        secrets = {settings.kafka_password, settings.token, *url_passwords, *map(unquote, url_passwords)}
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)

    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        for secret in self._secrets:
            message = message.replace(secret, "***")
        timestamp = format_time(int(record.created * 1000))
        if self._is_json:
            line = {"time": timestamp, "level": record.levelname.lower(), "logger": record.name, "message": message}
            return msgspec.json.encode(line).decode()
        return f"{timestamp} {record.levelname} {message}"


class RateLimitFilter(logging.Filter):
    """Rate-limits warnings and errors per call site, since an outage causes many failures a second."""

    def __init__(self) -> None:
        super().__init__()
        self._suppressed_until: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        call_site = (record.pathname, record.lineno)
        now = time.monotonic()
        if record.levelno in (logging.WARNING, logging.ERROR) and now < self._suppressed_until.get(call_site, 0):
            return False
        self._suppressed_until[call_site] = now + _RATE_LIMIT_SECONDS
        return True


def configure_logging(settings: Settings) -> None:
    """Log to stderr: the worker at `settings.log_level`, and libraries at the warning level."""
    handler = logging.StreamHandler()
    handler.setFormatter(RedactingFormatter(settings))
    handler.addFilter(RateLimitFilter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("warmstart.worker").setLevel(settings.log_level.upper())
    if settings.log_level != "debug":
        # Faust's services log every lifecycle step through this logger, at the info level.
        logging.getLogger("warmstart.worker.kafka.faust_app").setLevel(logging.WARNING)
    logging.captureWarnings(True)
