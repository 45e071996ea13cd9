# What `fit --data rows.csv --label COLUMN --tolerance T` runs: a small MLP whose estimate provably moves by at most T.
# ε is in standard deviations of each column, and T is in the label's units.
seed_everything: 0
data:
  class_path: certlight.TableData
  init_args: {eps_scale: std, regression: true}
model:
  network:
    class_path: certlight.MLP
    init_args: {hidden: [64, 32]}
  objective:
    class_path: certlight.Regression
    init_args: {eps: 0.1, ramp: [2, 12]}
  optimizer:
    class_path: torch.optim.Adam
    init_args: {lr: 5e-3}
trainer:
  max_epochs: 30
  callbacks:
    - class_path: certlight.ExactCertification
      init_args: {eps: 0.1, range: null, samples: 200, budget: 2}
