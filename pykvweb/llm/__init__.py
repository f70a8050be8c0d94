"""Language models over quantized caches, read straight from the hub's own files."""

from pykvweb.llm.model import Model, Piece, load

__all__ = ["Model", "Piece", "load"]
