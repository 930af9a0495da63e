description: Three energies, and prediction by gradient descent on their sum.
model:
  name: ecbm
