description: Gaussian concept embeddings.
model:
  name: probcbm
