description: Correlated concepts, so that a correction moves the others too.
model:
  name: scbm
