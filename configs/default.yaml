# What bare `fit` runs: the small CNN on 4,000 digits that need no download, with both certificates at every epoch.
seed_everything: 0
data:
  source: digits
  batch_size: 50
  shift: 1
model:
  network:
    class_path: certlight.CNN
  objective:
    class_path: certlight.Gaussian
    init_args: {sigma: 0.25}
  regularizers:
    - class_path: certlight.L1
      init_args: {weight: 1.5e-5}
    - class_path: certlight.ReluStability
      init_args: {weight: 6e-4, eps: 0.1, ramp: [0, 1]}
    - class_path: certlight.WeightPruning
      init_args: {threshold: 1e-3}
    - class_path: certlight.IBP # a little of it leaves fewer samples on the edge, where proofs are slow
      init_args: {weight: 0.02, eps: 0.1, ramp: [0, 1], warmup: 0, init: false}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 6e-3}
trainer:
  max_epochs: 12
  callbacks:
    - class_path: certlight.ExactCertification
      init_args: {eps: 0.1, samples: 100, budget: 3.5, timeout: 10, search: milp}
    - class_path: certlight.SmoothingCertification
      init_args: {sigma: 0.25, radii: [0.25, 0.5], samples: 100, n: 500}
