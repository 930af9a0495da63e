"""Plumbing that the other packages share. Nothing here imports torch."""
