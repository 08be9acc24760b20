"""Plots: what each shows is plain data, and only `drawing` knows Matplotlib."""
