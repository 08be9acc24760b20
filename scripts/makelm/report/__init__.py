"""Markdown, LaTeX, HTML and plots, made from `results` alone."""
