# For a GPU. MTL-IBP on the 7-layer CNN at ℓ∞ 2/255, with the settings of De Palma et al. (2024).
seed_everything: 0
data:
  source: cifar10
  batch_size: 128
  shift: 2
  flip: true
model:
  network:
    class_path: certlight.CNN7
    init_args: {mean: [0.4914, 0.4822, 0.4465], std: [0.2023, 0.1994, 0.2010]}
  objective:
    class_path: certlight.MTLIBP
    init_args: {eps: 2/255, alpha: 4e-3, ramp: [1, 81], steps: 8, step_size: 0.25, attack_eps: 4.2/255}
  regularizers:
    - class_path: certlight.L1
      init_args: {weight: 3e-6, per_position: false, last_layer: true}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 5e-4}
  decay:
    class_path: certlight.Milestones
    init_args: {epochs: [120, 140], factor: 0.2}
trainer:
  max_epochs: 160
  gradient_clip_val: 10
  callbacks:
    - class_path: certlight.ExactCertification
      init_args: {eps: 2/255, samples: 100, budget: 10, background: true}
