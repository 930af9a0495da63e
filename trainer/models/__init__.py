"""The concept models, one in each file. None knows of ranks, accelerate, DeepSpeed or Ray."""
