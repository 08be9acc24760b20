"""A user's own benchmark or objective, named in a study as `file.py:Name`."""
