"""Turns a `Source`, or a backbone's features, into a folder of shards."""
