description: A CEM whose embeddings are learned vectors plus a residual.
model:
  name: mixcem
