"""A study file's settings, and reading and checking them. Imports nothing heavy."""
