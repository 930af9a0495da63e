"""Chooses cases for an expert, and writes the page on which they correct them."""
