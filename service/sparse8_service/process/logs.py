"""Logs as one JSON object a line, so that users' text cannot forge a line or drive a terminal."""

import json
import logging
from datetime import UTC, datetime

logger = logging.getLogger("sparse8")


def log(level: int, event: str, cause: BaseException | None = None, /, **fields: object) -> None:
    logger.log(level, event, exc_info=cause, extra={"fields": fields})


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def log_to_stderr(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    logger.setLevel(level.upper())
