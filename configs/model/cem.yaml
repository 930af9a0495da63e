description: Concept embeddings, with a quarter of the concepts corrected in training.
model:
  name: cem
