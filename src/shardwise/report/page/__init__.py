"""One self-contained HTML page for a result."""

from shardwise.report.page.document import page, predictions_in

__all__ = ["page", "predictions_in"]
