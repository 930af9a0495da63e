description: EE-CBM with all its terms.
model:
  name: eecbm
