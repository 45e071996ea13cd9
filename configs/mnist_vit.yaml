# IBP on a vision transformer of one block, for ℓ∞ 0.1.
seed_everything: 0
data:
  source: mnist
  batch_size: 128
model:
  network:
    class_path: certlight.ViT
    init_args: {patch: 7, width: 32, depth: 1, heads: 2, hidden: 64, head: [128]}
  objective:
    class_path: certlight.IBP
    init_args: {eps: 0.11, ramp: [0.5, 5]}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 3e-3}
  decay:
    class_path: certlight.Cosine
    init_args: {hold: 0.4}
trainer:
  max_epochs: 15
  gradient_clip_val: 10
  callbacks:
    - class_path: certlight.ExactCertification
      init_args: {eps: 0.1, samples: 100, budget: 2}
