description: Bool-CBM. The head learns from predictions rounded to 0 or 1.
base: cbm-fuzzy
model:
  hard: true
