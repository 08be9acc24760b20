"""A study file, its expansion into steps, and their keys. Imports nothing heavy."""
