description: Ours. It scores whole vectors of concepts, and its label depends on them.
model:
  name: codebook
  dropout: 0.1
