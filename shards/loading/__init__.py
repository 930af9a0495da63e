"""Fetches samples from a disk or a URL, and serves them as batches in a seeded order."""
