# For a GPU. ResNet-110 under Gaussian noise, with the settings of Cohen et al. (2019).
seed_everything: 0
data:
  source: cifar10
  batch_size: 256
  shift: 4
  flip: true
model:
  network:
    class_path: certlight.ResNet
    init_args: {depth: 110, mean: [0.4914, 0.4822, 0.4465], std: [0.2023, 0.1994, 0.2010]}
  objective:
    class_path: certlight.Gaussian
    init_args: {sigma: 0.25}
  optimizer:
    class_path: torch.optim.SGD
    init_args: {lr: 0.1, momentum: 0.9, weight_decay: 1e-4}
  decay:
    class_path: certlight.Milestones
    init_args: {epochs: [30, 60], factor: 0.1}
trainer:
  max_epochs: 90
  callbacks:
    - class_path: certlight.SmoothingCertification
      init_args: {sigma: 0.25, radii: [0.25, 0.5], samples: 50, n0: 20, n: 400, predict_n: 30}
