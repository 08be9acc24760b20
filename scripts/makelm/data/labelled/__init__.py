"""Labelled data: from files as people have them to one normalised form."""
