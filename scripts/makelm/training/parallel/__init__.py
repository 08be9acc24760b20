"""Engines for several processes."""
