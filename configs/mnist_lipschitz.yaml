# MNIST, certified within ℓ2 radius 1.58 by one forward pass: orthogonal dense layers, MaxMin and a margin loss.
seed_everything: 0
data:
  source: mnist
  batch_size: 1024
model:
  network:
    class_path: certlight.OrthogonalNet
    init_args: {hidden: [512, 512, 512, 512], mean: [0.13]}
  objective:
    class_path: certlight.Margin
    init_args: {eps: 1.58, temperature: 0.1, cap: 0.3, ramp: [3, 20]}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 1e-2}
  decay:
    class_path: certlight.Cosine
    init_args: {hold: 0.2}
trainer:
  max_epochs: 70
  callbacks:
    - class_path: certlight.LipschitzCertification
      init_args: {eps: 1.58, samples: 500}
