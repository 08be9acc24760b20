"""T5 and its multilingual kin."""
