# PGD, L1, ReLU stability and pruning (Xiao et al. 2019): a small CNN that the MILP decides quickly at ℓ∞ 0.1.
seed_everything: 0
data:
  source: mnist
  batch_size: 128
model:
  network:
    class_path: certlight.CNN
  objective:
    class_path: certlight.PGD
    init_args: {eps: 0.1, ramp: [0, 1], steps: 2, step_size: 1.0}
  regularizers:
    - class_path: certlight.L1
      init_args: {weight: 2e-5}
    - class_path: certlight.ReluStability
      init_args: {weight: 4e-4, eps: 0.1, ramp: [0, 1], samples: 32}
    - class_path: certlight.WeightPruning
      init_args: {threshold: 1e-3}
    - class_path: certlight.ReluPruning
      init_args: {epoch: 9, share: 0.98}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 2e-3}
trainer:
  max_epochs: 12
  callbacks:
    - class_path: certlight.ExactCertification
      init_args: {eps: 0.1, samples: 100, budget: 1}
