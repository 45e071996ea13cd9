# Interval bounds on small random cells of angles (Yang et al. 2023), for any rotation within ±30°.
seed_everything: 0
data:
  source: mnist
  batch_size: 128
model:
  network:
    class_path: certlight.CNN
    init_args: {channels: [16, 32], kernels: [4, 4], strides: [2, 2], hidden: [200], batch_norm: true}
  objective:
    class_path: certlight.MTLIBP
    init_args:
      region: {rotate: [-30, 30], tries: 4, cell: 0.02}
      alpha: 0.3
      ramp: [0.2, 2]
      step_size: 0.1
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 3e-3}
  decay:
    class_path: certlight.Cosine
    init_args: {hold: 0.4}
trainer:
  max_epochs: 10
  gradient_clip_val: 10
  callbacks:
    - class_path: certlight.ExactCertification
      init_args: {rotate: [-30, 30], samples: 50, budget: 15}
