# MTL-IBP (De Palma et al. 2024) on a five-layer CNN with batch norm, for ℓ∞ 2/255. It trains on a CPU.
# As in cifar10_cnn5, the intervals have a small weight, and the bounds and the attack have larger radii than 2/255.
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
    class_path: certlight.MTLIBP
    init_args: {eps: 2.5/255, alpha: 0.01, ramp: [0, 8], attack_eps: 3.5/255, warmup: 0.34}
  regularizers:
    - class_path: certlight.L1
      init_args: {weight: 3e-6, per_position: false, last_layer: true}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 3e-3}
  decay:
    class_path: certlight.Cosine
    init_args: {hold: 0.4}
trainer:
  max_epochs: 22
  gradient_clip_val: 10
  callbacks:
    - class_path: certlight.ExactCertification
      init_args: {eps: 2/255, samples: 100, budget: 5}
