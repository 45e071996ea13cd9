# IBP on the small CNN with batch norm, for Fashion-MNIST at ℓ∞ 0.1.
seed_everything: 0
data:
  source: fashion_mnist
  batch_size: 128
model:
  network:
    class_path: certlight.CNN
    init_args: {batch_norm: true}
  objective:
    class_path: certlight.IBP
    init_args: {eps: 0.1, ramp: [0.2, 2]}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 3e-3}
trainer:
  max_epochs: 5
  gradient_clip_val: 10
  callbacks:
    - class_path: certlight.ExactCertification
      init_args: {eps: 0.1, samples: 100, budget: 1}
