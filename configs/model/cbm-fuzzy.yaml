description: Fuzzy-CBM. The head learns from predicted probabilities, jointly with the concepts.
base: cbm
model:
  mode: joint
