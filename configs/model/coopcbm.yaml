description: A joint bottleneck with an auxiliary label and the concept orthogonal loss.
model:
  name: coopcbm
