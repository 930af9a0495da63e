"""What concept models are made of: their contract, losses, layers, heads and disentanglers."""
