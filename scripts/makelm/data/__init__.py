"""Downloads, readers of users' files, and token shards."""
