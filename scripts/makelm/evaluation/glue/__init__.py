"""GLUE: metrics, scoring of prediction files and the submission."""
