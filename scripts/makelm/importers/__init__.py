"""Turns other tools' job files into a study and a profile."""
