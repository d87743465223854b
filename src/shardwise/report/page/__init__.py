"""Renders a result as one self-contained HTML page."""

from shardwise.report.page.document import page, predictions_in, server_page

__all__ = ["page", "predictions_in", "server_page"]
