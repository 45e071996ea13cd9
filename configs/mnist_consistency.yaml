# LeNet with consistency regularization (Jeong and Shin 2020), for ℓ2 certificates by smoothing.
seed_everything: 0
data:
  source: mnist
  batch_size: 64
model:
  network:
    class_path: certlight.LeNet
  objective:
    class_path: certlight.Consistency
    init_args: {sigma: 0.5, lam: 5, eta: 0.5, m: 2}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 1.5e-3}
trainer:
  max_epochs: 12
  callbacks:
    - class_path: certlight.SmoothingCertification
      init_args: {sigma: 0.5, radii: [0.5, 1.0], samples: 50, n0: 20, n: 400, predict_n: 30}
