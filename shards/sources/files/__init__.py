"""Finds a data set's files, in folders and in archives."""
