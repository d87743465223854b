"""Rates measured on this machine."""

from shardwise.spec.documents import Document


class Calibration(Document, frozen=True, kw_only=True, tag="calibration"):
    device: str
    measured_at: str
