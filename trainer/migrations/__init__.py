"""Brings what earlier releases stored to today's format as it is read: a module for each stored thing.

What must be recovered from a run's shards is in `trainer.runs.migrations`. docs/formats.md lists them all.
"""
