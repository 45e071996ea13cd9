# A small CNN with consistency regularization (Jeong and Shin 2020), for ℓ2 certificates by smoothing at σ = 0.5.
seed_everything: 0
data:
  source: mnist
  batch_size: 128
model:
  network:
    class_path: certlight.CNN
    init_args: {channels: [16, 40], kernels: [6, 4], strides: [2, 2], hidden: [320], batch_norm: true}
  objective:
    class_path: certlight.Consistency
    init_args: {sigma: 0.5, lam: 11, eta: 0.5, m: 2}
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 3e-3, weight_decay: 0.05}
  decay:
    class_path: certlight.Cosine
    init_args: {hold: 0.1}
trainer:
  max_epochs: 100
  callbacks:
    # A radius of 1.5 takes over 5,000 draws of each image, which is too dear for every epoch.
    - class_path: certlight.SmoothingCertification
      init_args: {sigma: 0.5, radii: [1.0, 1.5], samples: 80, n0: 20, n: 5200, predict_n: 30, every_n_epochs: 10}
