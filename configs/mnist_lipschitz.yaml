# MNIST, certified within ℓ2 radius 1.58 by one forward pass: orthogonal dense layers, MaxMin and a margin loss.
seed_everything: 0
data:
  source: mnist
  batch_size: 512
model:
  network:
    class_path: certlight.LipschitzNet
    init_args: {hidden: [256, 256, 256, 256], mean: [0.13]}
  objective:
    class_path: certlight.Margin
    init_args: {eps: 1.58, temperature: 0.1}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 8e-3}
trainer:
  max_epochs: 35
  callbacks:
    - class_path: certlight.LipschitzCertification
      init_args: {eps: 1.58, samples: 5000}
