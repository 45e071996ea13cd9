# For a GPU. MTL-IBP on the 5-layer CNN for ℓ∞ 2/255, with the settings that CTRAIN tuned.
# The bounds are at 1.26 times that radius, and the attack at 2.24 times.
seed_everything: 0
data:
  source: cifar10
  batch_size: 512
  shift: 2
  flip: true
model:
  network:
    class_path: certlight.CNN5
    init_args: {mean: [0.4914, 0.4822, 0.4465], std: [0.2023, 0.1994, 0.2010]}
  objective:
    class_path: certlight.MTLIBP
    init_args:
      {eps: 2.52/255, alpha: 2.5e-3, ramp: [5, 76], steps: 8, step_size: 0.25, attack_eps: 4.48/255, warmup: 0.34}
  regularizers:
    - class_path: certlight.L1
      init_args: {weight: 3e-6, per_position: false, last_layer: true}
  optimizer:
    class_path: torch.optim.RAdam
    init_args: {lr: 2.7e-3}
  decay:
    class_path: certlight.Milestones
    init_args: {epochs: [94, 130], factor: 0.066}
trainer:
  max_epochs: 160
  gradient_clip_val: 10
  callbacks:
    - class_path: certlight.ExactCertification
      init_args: {eps: 2/255, samples: 100, budget: 10, background: true}
