# See "EE-CBM" in docs/models.md.
description: EE-CBM with all its terms, trained with corrections so that it gains from them.
model:
  name: eecbm
  gate: grades
  intervention_rate: 0.5  # the paper makes none, and its model then gains nothing from corrections
