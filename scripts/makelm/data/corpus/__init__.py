"""Turns corpus files into documents, and documents into token shards."""
