"""The `makelm` command."""
