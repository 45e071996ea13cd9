# PGD, L1, ReLU stability and pruning (Xiao et al. 2019): a small CNN that the MILP decides quickly at ℓ∞ 0.1.
seed_everything: 0
data:
  source: mnist
  batch_size: 128
model:
  network:
    class_path: certlight.CNN
    init_args: {hidden: [200]}
  objective:
    class_path: certlight.PGD # at twice the radius, which leaves wide margins to prove
    init_args: {eps: 0.2, ramp: [0, 2], steps: 3, step_size: 0.6}
  regularizers:
    - class_path: certlight.L1
      init_args: {weight: 5e-6}
    - class_path: certlight.ReluStability
      init_args: {weight: 2e-4, eps: 0.1, ramp: [0, 2], samples: 32}
    - class_path: certlight.WeightPruning
      init_args: {threshold: 1e-3}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 3e-3}
  decay:
    class_path: certlight.Cosine
    init_args: {hold: 0.2}
trainer:
  max_epochs: 20
  callbacks:
    - class_path: certlight.ExactCertification
      init_args: {eps: 0.1, samples: 100, budget: 1.5}
