description: A joint bottleneck whose head reads the concepts' logits.
model:
  name: logitcbm
