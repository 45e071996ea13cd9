# LeNet under Gaussian noise (Cohen et al. 2019), for ℓ2 certificates by smoothing.
seed_everything: 0
data:
  source: mnist
  batch_size: 128
model:
  network:
    class_path: certlight.LeNet
  objective:
    class_path: certlight.Gaussian
    init_args: {sigma: 0.5}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 2e-3}
trainer:
  max_epochs: 24
  callbacks:
    - class_path: certlight.SmoothingCertification
      init_args: {sigma: 0.5, radii: [0.5, 1.0], samples: 50, n0: 20, n: 400, predict_n: 30, every_n_epochs: 2}
