"""The published data sets, each read as its download is laid out."""
