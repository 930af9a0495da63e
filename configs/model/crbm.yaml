description: Concepts, and a residual that a penalty keeps free of them.
model:
  name: crbm
  disentangler:
    name: hsic
