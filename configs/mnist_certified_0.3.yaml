# IBP (Shi et al. 2021) on a five-layer CNN with batch norm, for ℓ∞ 0.3.
seed_everything: 0
data:
  source: mnist
  batch_size: 128
model:
  network:
    class_path: certlight.CNN
    # At this radius the first layer learns only thresholds on single pixels, so it can be tiny.
    init_args: {channels: [4, 32, 64], kernels: [1, 4, 4], strides: [1, 2, 2], hidden: [256], batch_norm: true}
  objective:
    class_path: certlight.IBP
    init_args: {eps: 0.34, ramp: [0, 10], norm_samples: 48}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 6e-3, betas: [0.9, 0.99]}
  decay:
    class_path: certlight.Cosine
    init_args: {hold: 0.2}
trainer:
  max_epochs: 56
  gradient_clip_val: 10
  callbacks:
    - class_path: certlight.ExactCertification
      init_args: {eps: 0.3, samples: 100, budget: 1}
