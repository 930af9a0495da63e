"""From a user's own labels, splits and groups, as they were written, to a `Source`."""
