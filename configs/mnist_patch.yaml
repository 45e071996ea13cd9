# Interval bounds on the worst of a few likely positions (Chiang et al. 2020), for any patch of 2 × 2 pixels.
seed_everything: 0
data:
  source: mnist
  batch_size: 128
model:
  network:
    class_path: certlight.CNN
    init_args: {channels: [16, 32], kernels: [4, 4], strides: [2, 2], hidden: [200], batch_norm: true}
  objective:
    class_path: certlight.IBP
    init_args:
      region: {patch: 2, tries: 6}
      ramp: [0.1, 1]
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 3e-3}
  decay:
    class_path: certlight.Cosine
    init_args: {hold: 0.4}
trainer:
  max_epochs: 2
  gradient_clip_val: 10
  callbacks:
    - class_path: certlight.ExactCertification
      init_args: {patch: 2, samples: 50, budget: 15}
