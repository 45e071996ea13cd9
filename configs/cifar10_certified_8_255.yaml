# IBP (Shi et al. 2021) on a five-layer CNN with batch norm, for ℓ∞ 8/255. It trains on a CPU.
seed_everything: 0
data:
  source: cifar10
  batch_size: 128
  val_size: 2000
  flip: true
model:
  network:
    class_path: certlight.CNN
    init_args:
      channels: [32, 64, 64]
      kernels: [4, 4, 3]
      strides: [2, 2, 1]
      hidden: [256]
      batch_norm: true
      mean: [0.4914, 0.4822, 0.4465]
      std: [0.2023, 0.1994, 0.2010]
  objective:
    class_path: certlight.IBP
    init_args: {eps: 8/255, ramp: [0, 6], norm_samples: 48}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 3e-3}
  decay:
    class_path: certlight.Cosine
    init_args: {hold: 0.4}
trainer:
  max_epochs: 18
  gradient_clip_val: 10
  callbacks:
    - class_path: certlight.ExactCertification
      init_args: {eps: 8/255, samples: 100, budget: 3}
