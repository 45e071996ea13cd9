seed_everything: 0
data: {source: data.npz, batch_size: 20}
model:
  network: {class_path: train.networks.MLP, init_args: {hidden: [12, 12]}}
  objective: {class_path: train.objectives.Gaussian, init_args: {sigma: 0.25}}
  regularizers:
    - {class_path: train.regularizers.L1, init_args: {weight: 1e-4}}
    - {class_path: train.regularizers.ReluStability, init_args: {weight: 1e-4, eps: 0.1}}
  optimizer: {class_path: torch.optim.Adam, init_args: {lr: 3e-2}}
trainer:
  max_epochs: 2
  callbacks:
    - {class_path: callbacks.ExactCertification, init_args: {eps: 0.18, samples: 6, search: milp, attack: false}}
    - {class_path: callbacks.SmoothingCertification, init_args: {sigma: 0.25, radii: [0.25], samples: 6, n: 200}}
    - {class_path: callbacks.LipschitzCertification, init_args: {eps: 0.2, samples: 6}}
