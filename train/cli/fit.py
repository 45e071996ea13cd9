"""`fit`, `validate`, `test` and `predict`: LightningCLI, with recipes, safe checkpoints and one-line errors."""

import json
import logging
import re
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

import pytorch_lightning as pl
import torch
import yaml
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.cli import ArgsType, LightningArgumentParser, LightningCLI
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException

from certlight.certify.errors import InputError, first_line
from certlight.datamodules.files import is_table, read
from certlight.datamodules.images import ImageData
from certlight.datamodules.sources import canonical
from certlight.train import checkpoints, classes, recipes, runs
from certlight.train.module import Classifier

_PLACEMENT = ("accelerator", "devices", "num_nodes", "strategy")
_CLASS_PATH = re.compile(r"(?<![\w./-])(train|callbacks|datamodules)(\.\w+)*\.[A-Z]\w*")
_NOISE = (
    ".*does not have many workers",
    ".*LeafSpec",
    ".*smaller than the logging interval",
    ".*exists and is not empty",
    "Be aware that when using `ckpt_path`",
)


def run(argv: Sequence[str]) -> None:
    command, *words = argv
    classes.import_from_here()
    with _plain_warnings():
        with _as_input_errors():
            cli = CLI(command, words)
        try:
            cli.execute()
        except MisconfigurationException as error:
            raise InputError(first_line(error)) from None
        except SIGTERMException:
            sys.exit(143)  # Lightning's own status is 0
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):
                signal.signal(signal.SIGINT, signal.default_int_handler)  # Lightning leaves it ignored
                raise KeyboardInterrupt from None
            raise


class _Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["allow_abbrev"] = False
        super().__init__(*args, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(f"{_reasons(message)} (see `{self.prog} --help`)") from ex


def _reasons(message: str) -> str:
    """jsonargparse's error in one line, without the whole values and the members of a union that it lists."""
    padding = r"Expected a <class 'NoneType'>|Subtypes:|Errors:|Given value|Does not validate|Problem with"
    lines = (line.strip(" -") for line in message.splitlines())
    text = " ".join(dict.fromkeys(line[:200] for line in lines if line and not re.match(padding, line)))
    return re.sub(r'Parser key ("config": )?| \(see `[^`]*`\)', "", text)[:500]


class CLI(LightningCLI):
    """Settings come from `--config`, or else from the checkpoint, or else the default recipe; options go on top."""

    def __init__(self, command: str, words: list[str]) -> None:
        self.command, self.words, self.name = command, words, "default"
        self.saved: dict[str, Any] = {}
        super().__init__(
            Classifier,
            pl.LightningDataModule,
            subclass_mode_data=True,
            save_config_kwargs={"overwrite": True},
            seed_everything_default=0,
            parser_class=_Parser,
            parser_kwargs={"prog": f"certlight {command}", "description": self.__doc__},
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help="The checkpoint to resume from, or to evaluate.")
        parser.add_argument("--label", type=str | None, help="The column of a table that holds the classes.")
        parser.add_argument("--trust", action="store_true", help="Let it import and run code that is not certlight's.")
        parser.set_defaults({"data": {"class_path": "certlight.ImageData"}, "trainer.enable_model_summary": False})

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        options = list(_options(self.words))
        given = dict(options)
        configs = [recipes.find(value) for option, value in options if option == "--config" and value]
        if path := given.get("--ckpt_path"):
            self.saved = checkpoints.read(path, "--trust" in given)
            if not isinstance(self.saved, dict) or checkpoints.KEY not in self.saved:
                raise InputError(f"{path} was not written by `fit`; `certify {path} --network CLASS` takes other files")
            run = self.saved[checkpoints.KEY]
            run["config"] = classes.with_current_paths(run["config"], theirs_first=False)
        elif self.command != "fit" and not any(option.endswith(("-h", "help", "print_config")) for option in given):
            raise InputError(f"{self.command} needs trained weights; give --ckpt_path FILE")
        bases = [classes.with_current_paths(recipes.read(path), theirs_first=True) for path in configs]
        for base in bases:
            if isinstance(source := base.get("data"), str) and not classes.names_class(source):
                base["data"] = {"source": source}
        if configs:
            self.name = configs[0].stem
        table = _holds_rows(given, bases)
        if not any("network" in (base.get("model") or {}) for base in bases):
            bases.insert(0, self._base("--trust" in given, "table" if table else "default"))
        if table:
            parser.set_defaults({"data": {"class_path": "certlight.TableData"}})
        words = [f"--config={json.dumps(base, default=str)}" for base in bases]
        for option, value in options:
            if option == "--data" and value and not classes.names_class(value):
                option = "--data.source"
            option = {"--label": "--data.label"}.get(option, option)
            if value and not option.endswith(("dir", "source", "path", "label")):
                value = _CLASS_PATH.sub(lambda found: classes.current_path(found[0], theirs_first=True), value)
            if value and recipes.FRACTION.match(value) and not option.endswith(("dir", "source", "path")):
                value = repr(recipes.fraction(value))
            if option != "--config" or not value:
                words.append(option if value is None else f"{option}={value}")
        self.config = parser.parse_args(words)
        self.config.pop("config", None)
        self.config.pop("label")
        if self.config.ckpt_path != given.get("--ckpt_path"):
            raise InputError("ckpt_path does not belong in a config file; give --ckpt_path on the command line")

    def _base(self, trust: bool, recipe: str) -> dict[str, Any]:
        if not (config := self.saved.get(checkpoints.KEY, {}).get("config")):
            self.name = recipe if self.name == "default" else self.name
            return recipes.read(recipes.SHIPPED / f"{recipe}.yaml")
        # Where a run took place is no part of it: the checkpoint may have come from another machine.
        left_out = _PLACEMENT if self.command == "fit" else (*_PLACEMENT, "logger")
        config = config | {"trainer": {key: value for key, value in config["trainer"].items() if key not in left_out}}
        if not trust:
            classes.check_trusted(config)
        self.name = "resumed"
        return config

    def before_instantiate_classes(self) -> None:
        data, network = self.config.data, self.config.model.network
        if data.class_path in checkpoints.OWN_DATA:
            data.init_args.source = canonical(data.init_args.source)
            if "data_dir" in data.init_args:
                data.init_args.data_dir = str(Path(data.init_args.data_dir).expanduser().resolve())
            self._data = classes.build(data.as_dict())
            for key, value in self._data.network_arguments().items():
                if network.class_path.startswith("certlight.") and network.get(f"init_args.{key}", 0) is None:
                    network.init_args[key] = value
        if self.saved and (before := self.saved[checkpoints.KEY]["config"]):
            self._check_same_run(before, self._settings())
            if (seen := checkpoints.trained_on(self.saved)) and data.class_path in checkpoints.OWN_DATA:
                same_source = before["data"]["init_args"]["source"] == data.init_args.source
                if (self.command == "fit" or same_source) and seen != self._data.state_dict():
                    raise InputError(
                        f"the training samples in {data.init_args.source} are not the checkpoint's, so its splits "
                        "would mix; restore them, or start a new run without --ckpt_path"
                    )
        self.path = Path(self.config.pop("ckpt_path") or "").expanduser() if self.saved else None
        self.trust = self.config.pop("trust")

    def after_instantiate_classes(self) -> None:
        self.model.config = self._settings()
        self.model.configure_optimizers()  # a bad setting is refused before the run's folder is made
        if isinstance(self.datamodule, ImageData) and self.config.data.class_path in checkpoints.OWN_DATA:
            self.datamodule.splits = self._data.splits  # read once
        self.model.adopt_domain(self.datamodule)

    def _settings(self) -> dict[str, Any]:
        settings = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
        return {key: settings[key] for key in ("seed_everything", "trainer", "model", "data")}

    def _check_same_run(self, before: dict[str, Any], now: dict[str, Any]) -> None:
        """Lightning would let one side win silently."""
        kept = ("seed_everything", "model.", "data.") if self.command == "fit" else ("model.network.",)
        old, new = dict(_leaves(before)), dict(_leaves(now))
        for key in sorted(old.keys() | new.keys()):
            movable = key.endswith(".data_dir") or (
                key.endswith(".source") and not Path(old.get(key, "")).exists() and Path(old.get(key, "")).is_absolute()
            )
            if key.startswith(kept) and old.get(key) != new.get(key) and not movable:
                raise InputError(
                    f"{key.replace('.init_args', '')} is {new.get(key)}, but the checkpoint was trained with "
                    f"{old.get(key)}; leave it as it was, or start a new run without --ckpt_path"
                )

    def instantiate_trainer(self, **kwargs: Any) -> pl.Trainer:
        options = self.config_init.trainer
        callbacks = (
            options.callbacks if isinstance(options.callbacks, list) else list(filter(None, [options.callbacks]))
        )
        if options.enable_progress_bar is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
            callbacks = [*callbacks, runs.Progress()]
        root = str(options.default_root_dir or "runs")
        if self.command != "fit":
            self.save_config_callback = None
        elif options.enable_checkpointing is not False:
            callbacks = callbacks + runs.checkpoints(
                callbacks, options.check_val_every_n_epoch or 1, options.logger is False
            )
        if options.logger in (None, True):
            fitting = self.command == "fit"
            kwargs["logger"] = runs.csv_logger(
                root, self.name if fitting else self.command, self.path if fitting else None
            )
        return super().instantiate_trainer(callbacks=callbacks, default_root_dir=root, **kwargs)

    def execute(self) -> None:
        trainer, arguments = self.trainer, {"ckpt_path": self.path, "weights_only": not self.trust}
        if self.command == "predict":
            return self._predict(arguments)
        if self.command == "fit" and self.path and isinstance(trainer.logger, CSVLogger):
            runs.keep_history(trainer.logger, self.path, self.saved["epoch"], self.saved["global_step"])
        if self.command != "fit":
            arguments["verbose"] = False
        with redirect_stdout(sys.stderr):
            getattr(trainer, self.command)(self.model, datamodule=self.datamodule, **arguments)
        if trainer.is_global_zero:
            shown = {name: f"{float(value):.4g}" for name, value in sorted(trainer.callback_metrics.items())}
            shown = {name: value for name, value in shown.items() if not name.startswith("train/")}
            for callback in trainer.checkpoint_callbacks if self.command == "fit" else ():
                if path := getattr(callback, "best_model_path", None):
                    shown[f"{Path(path).stem} checkpoint"] = path
            print("\n".join(f"{name:<34} {value}" for name, value in shown.items()))
        return None

    def _predict(self, arguments: dict[str, Any]) -> None:
        """Prints the class of each test image, one a line."""
        if self.trainer.world_size > 1:
            raise InputError("predict prints the classes in order, from one device; give --trainer.devices 1")
        with redirect_stdout(sys.stderr):
            logits: Any = self.trainer.predict(self.model, datamodule=self.datamodule, **arguments)
        print(*torch.cat(logits).argmax(1).tolist(), sep="\n")


def _holds_rows(given: dict[str, str | None], bases: list[dict[str, Any]]) -> bool:
    """Whether the data that is named, with no class for it, is a table or arrays that are no images."""
    data: dict[str, Any] = {}
    for part in (base["data"] for base in bases if isinstance(base.get("data"), dict)):
        data |= part | part.get("init_args", {})
    source = given.get("--data.source") or given.get("--data") or data.get("source")
    if not isinstance(source, str) or "class_path" in data or classes.names_class(source):
        return False
    if is_table(source) or "range" in data or "--data.range" in given:
        return True
    return source.lower().endswith(".npz") and all(x.dim() == 2 for x, _ in read(source).values())


def _options(words: list[str]) -> Iterator[tuple[str, str | None]]:
    """Each option with its value, whether `=` or a space parts them."""
    words = list(words)
    while words:
        option, equals, value = words.pop(0).partition("=")
        option = "--config" if option == "-c" else option
        if equals:
            yield option, value
        elif option.startswith("--") and words and not words[0].startswith("--") and words[0] not in ("-c", "-h"):
            yield option, words.pop(0)
        else:
            yield option, None


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value)):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


@contextmanager
def _as_input_errors() -> Iterator[None]:
    """While a run is put together, whatever a constructor objects to is in the settings."""
    try:
        yield
    except (ValueError, MisconfigurationException, ModuleNotFoundError) as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, InputError):  # jsonargparse wraps what a constructor raises
            cause = cause.__cause__
        raise cause or InputError(_reasons(str(error))) from None


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Warnings as one line each, without Lightning's advertisements and its advice on loaders that are not slow."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        for pattern in _NOISE:
            warnings.filterwarnings("ignore", pattern)
        warnings.showwarning = lambda message, *_, **__: print(f"\nwarning: {message}", file=sys.stderr)
        yield
