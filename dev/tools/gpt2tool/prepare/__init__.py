"""`gpt2tool prepare`: from text to token shards."""
