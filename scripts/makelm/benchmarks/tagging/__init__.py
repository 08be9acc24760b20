"""A tag for each word: named entities, chunks or parts of speech."""
