"""What a folder of shards holds, and what a data set's reader hands to the writer."""
