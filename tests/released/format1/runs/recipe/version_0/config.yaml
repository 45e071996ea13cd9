# pytorch_lightning==2.6.6
seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: callbacks.ExactCertification
    init_args:
      eps: 0.18
      samples: 6
      budget: 30.0
      method: exact
      norm: inf
      brightness: null
      contrast: null
      search: milp
      solver: null
      attack: false
      timeout: null
      workers: null
      every_n_epochs: 1
      seed: 0
  - class_path: callbacks.SmoothingCertification
    init_args:
      sigma: 0.25
      radii:
      - 0.25
      samples: 6
      n: 200
      sequential: false
      predict_n: 100
      noise: gaussian
      n0: 100
      alpha: 0.001
      two_sided: false
      shared_noise: true
      batch_size: null
      precision: '32'
      every_n_epochs: 1
      seed: 0
  - class_path: callbacks.LipschitzCertification
    init_args:
      eps: 0.2
      samples: 6
      every_n_epochs: 1
      seed: 0
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  network:
    class_path: train.networks.MLP
    init_args:
      hidden:
      - 12
      - 12
      shape:
      - 1
      - 4
      - 4
      classes: 3
      mean: null
      std: null
  objective:
    class_path: train.objectives.Gaussian
    init_args:
      sigma: 0.25
      noise: gaussian
      weight: 1.0
  regularizers:
  - class_path: train.regularizers.L1
    init_args:
      weight: 0.0001
      per_position: true
  - class_path: train.regularizers.ReluStability
    init_args:
      weight: 0.0001
      eps: 0.1
      ramp:
      - 0.0
      - 0.0
      tight: false
      samples: null
  optimizer:
    class_path: torch.optim.Adam
    init_args:
      lr: 0.03
      betas:
      - 0.9
      - 0.999
      eps: 1.0e-08
      weight_decay: 0.0
      amsgrad: false
      foreach: null
      maximize: false
      capturable: false
      differentiable: false
      fused: null
      decoupled_weight_decay: false
  decay: null
data:
  class_path: datamodules.ImageData
  init_args:
    source: /srv/example/data.npz
    data_dir: /srv/example/data
    batch_size: 20
    val_size: null
    shift: 0
    flip: false
    seed: 0
ckpt_path: null
