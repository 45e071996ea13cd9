"""The one screen of help for `fit` and its kin. Imports no torch."""

import textwrap

from certlight.train.recipes import SHIPPED

ALL = "--help_all"

_FIT = """\
usage: certlight fit [--config RECIPE] [OPTIONS]

Train, and track certificates at every epoch. Options go on top of the recipe.

  --config RECIPE         a YAML file, or a shipped recipe [default]
  --data SOURCE           digits, mnist, cifar10, an .npz, a .csv or a folder
  --label COLUMN          a table's classes; also --ignore COLUMN, --encoding,
                          --categories COLUMN, --whole COLUMN, --header NAMES
  --change NAME=5%, --tolerance T   what may move in a row; a regression
  --ckpt_path FILE        resume that run; --init_from FILE starts a new one
  --seed_everything N     the run's seed [0]
  --trainer.max_epochs N  likewise any argument of Lightning's Trainer
  --model.objective.sigma 0.5, --model.optimizer.lr 1e-3, --model.compile true
  --model.regularizers.L1.weight 1e-5   one entry of a list, by its class
  --trainer.callbacks.ExactCertification.eps 2/255

{recipes}

--print_config shows the settings, --model.objective.help PGD one class's
arguments, and {all} every option."""

_OTHER = """\
usage: certlight {command} --ckpt_path FILE [OPTIONS]

{purpose}

  --ckpt_path FILE        a checkpoint of `fit`, whose settings are taken
  --data SOURCE           other data than the run's
  --trust                 let the checkpoint run code that is not certlight's

--print_config shows the settings, and {all} every option."""


def overview(command: str, purpose: str) -> str:
    names = sorted(file.stem for file in SHIPPED.glob("*.yaml"))
    recipes = textwrap.fill("Recipes: " + ", ".join(names), 80)
    return (_FIT if command == "fit" else _OTHER).format(command=command, purpose=purpose, recipes=recipes, all=ALL)
