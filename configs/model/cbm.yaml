description: A plain concept bottleneck, whose head learns from the true concepts.
model:
  name: cbm
