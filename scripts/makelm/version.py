"""The version, where any module can import it without the public API."""

__version__ = "0.1.0"
