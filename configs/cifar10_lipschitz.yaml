# CIFAR-10, certified within ℓ2 radius 36/255 by one forward pass: orthogonal convolutions, MaxMin and a margin loss.
seed_everything: 0
data:
  source: cifar10
  batch_size: 256
  val_size: 2000
  shift: 1
  flip: true
model:
  network:
    class_path: certlight.OrthogonalNet
    init_args: {channels: [96, 160], patches: [4, 2], blocks: [2, 2], hidden: [256, 256], mean: [0.49, 0.48, 0.45]}
  objective:
    class_path: certlight.Margin
    init_args: {eps: 0.35, temperature: 0.18, cap: 1.0, ramp: [4, 14]}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 8e-3}
  decay:
    class_path: certlight.Cosine
    init_args: {hold: 0.2}
trainer:
  max_epochs: 28
  callbacks:
    - class_path: certlight.LipschitzCertification
      init_args: {eps: 36/255, samples: 200}
