description: A CEM that also learns which concept to correct next.
model:
  name: intcem
train:
  clip_norm: 100
