# MTL-IBP (De Palma et al. 2024) on a five-layer CNN with batch norm, for ℓ∞ 0.1. It trains at twice that radius.
seed_everything: 0
data:
  source: mnist
  batch_size: 128
  shift: 1
model:
  network:
    class_path: certlight.CNN
    init_args: {channels: [32, 48, 48], kernels: [4, 4, 3], strides: [2, 2, 1], hidden: [256], batch_norm: true}
  objective:
    class_path: certlight.MTLIBP
    init_args: {eps: 0.2, alpha: 0.025, ramp: [0, 3]}
  regularizers:
    - class_path: certlight.L1
      init_args: {weight: 2e-6, per_position: false, last_layer: true}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 3e-3}
  decay:
    class_path: certlight.Cosine
    init_args: {hold: 0.4}
trainer:
  max_epochs: 20
  gradient_clip_val: 10
  callbacks:
    - class_path: certlight.ExactCertification
      init_args: {eps: 0.1, samples: 100, budget: 2}
