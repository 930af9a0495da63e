"""Joins a backbone to a concept model, and finds a model's class by its name."""
