# For a GPU. MTL-IBP on the 7-layer CNN at ℓ∞ 0.1, with the settings of De Palma et al. (2024).
seed_everything: 0
data:
  source: mnist
  batch_size: 256
model:
  network:
    class_path: certlight.CNN7
    init_args: {mean: [0.1307], std: [0.3081]}
  objective:
    class_path: certlight.MTLIBP
    init_args: {eps: 0.2, alpha: 0.01, ramp: [0, 20], steps: 1}
  regularizers:
    - class_path: certlight.L1
      init_args: {weight: 1e-5, per_position: false, last_layer: true}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 5e-4}
  decay:
    class_path: certlight.Milestones
    init_args: {epochs: [50, 60], factor: 0.2}
trainer:
  max_epochs: 70
  gradient_clip_val: 10
  callbacks:
    - class_path: certlight.ExactCertification
      init_args: {eps: 0.1, samples: 100, budget: 10, background: true}
