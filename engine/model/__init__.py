"""Finds, fetches, converts and opens model files."""

from pillion.engine.model.file import ModelFile
from pillion.engine.model.metadata import Metadata
from pillion.engine.model.resolve import resolve

__all__ = ["Metadata", "ModelFile", "resolve"]
