"""Recovers what runs of formats 1 and 2 did not record, from their configs and their shards."""
