description: Concept logits, with unsupervised units beside them.
model:
  name: hybridcbm
