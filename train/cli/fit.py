"""`fit`, `validate`, `test` and `predict`: LightningCLI, with recipes, safe checkpoints and one-line errors."""

import logging
import re
import signal
import sys
import warnings
from argparse import SUPPRESS, Action
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import pytorch_lightning as pl
import torch
import yaml
from jsonargparse import Namespace
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.cli import ArgsType, LightningArgumentParser, LightningCLI
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins.io import CheckpointIO
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException

import certlight
from certlight.certify.devices import cuda_problem, usable_gpus
from certlight.certify.errors import InputError, first_line
from certlight.datamodules.images import ImageData
from certlight.datamodules.sources import canonical
from certlight.train import checkpoints, classes, keeping, recipes, runs, weights
from certlight.train.cli import fit_options, overview, resuming, run_settings, table_options
from certlight.train.held_out import recalled
from certlight.train.module import Classifier
from certlight.train.progress import Progress
from certlight.train.trust import entries_of

_APPLY_ENTRIES = "--apply_entries"
_NOISE = (
    ".*does not have many workers",
    ".*LeafSpec",
    r"\s*Dump of a value that does not round-trip: a tuple",
    ".*smaller than the logging interval",
    ".*exists and is not empty",
    "Be aware that when using `ckpt_path`",
)


def run(argv: Sequence[str]) -> None:
    command, *words = ("--help" if word == overview.ALL else word for word in argv)
    classes.import_from_here()
    with _plain_warnings():
        try:
            cli = CLI(fit_options.parse(command, words))
        except (ValueError, MisconfigurationException, ModuleNotFoundError) as error:
            # While a run is put together, whatever a constructor objects to is in the settings.
            raise _as_input_error(error) from None
        try:
            cli.execute()
        except SIGTERMException:
            sys.exit(143)  # Lightning's own status is 0
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):
                signal.signal(signal.SIGINT, signal.default_int_handler)  # Lightning leaves it ignored
                raise KeyboardInterrupt from None
            raise


def _as_input_error(error: BaseException) -> InputError:
    """jsonargparse chains its errors: a TypeError for each setting on the way down, and last the reason."""
    chain = [error]
    while chain[-1].__cause__ and not isinstance(chain[-1], InputError):
        chain.append(chain[-1].__cause__)
    if isinstance(reason := chain[-1], InputError):
        return reason
    lines = [first_line(link) for link in chain if isinstance(link, TypeError) or link is reason]
    return InputError(" ".join(dict.fromkeys(lines))[:400])


class _Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["allow_abbrev"] = False
        super().__init__(*args, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ValueError(message) from ex


class CLI(LightningCLI):
    """Settings come from `--config`, or else from the checkpoint, or else the default recipe; options go on top."""

    def __init__(self, options: fit_options.Options) -> None:
        self.options = options
        # The file that gives the weights, and what it holds.
        self.file = Path(options.init_from).expanduser() if options.init_from else options.ckpt_path
        self.saved = self._read(self.file) if self.file else {}
        if options.ckpt_path and checkpoints.KEY not in self.saved:
            raise InputError(
                f"{self.file} was not written by `fit`; `certify {self.file} --network CLASS` takes other files"
            )
        self.start = run_settings.start(options, self.file, self.saved)
        super().__init__(
            Classifier,
            pl.LightningDataModule,
            subclass_mode_data=True,
            save_config_callback=None,
            seed_everything_default=0,
            parser_class=_Parser,
            parser_kwargs={
                "prog": f"certlight {options.command}",
                "description": f"{self.__doc__} `certlight {options.command} --help` lists certlight's own options.",
            },
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def _read(self, path: Path) -> dict[str, Any]:
        saved = checkpoints.read(path, self.options.trust)
        if isinstance(saved, torch.nn.Module):
            return saved.state_dict()
        if not isinstance(saved, dict):
            raise InputError(f"{path} holds a {type(saved).__name__}; give a checkpoint or a state dict")
        return saved

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        entries = self.options.entries

        class ApplyEntries(Action):
            """Comes last, when the lists are complete, and the parser has yet to check and print them."""

            def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
                for entry in entries:
                    entry.apply(namespace)

        parser.add_argument(_APPLY_ENTRIES, action=ApplyEntries, nargs=0, default=SUPPRESS, help=SUPPRESS)
        parser.add_argument("--init_from", type=str | None, help="A file with the weights that a new run starts from.")
        data_class = "certlight.TableData" if self.start.is_table else "certlight.ImageData"
        parser.set_defaults({"data": {"class_path": data_class}, "trainer.enable_model_summary": False})

    def _words(self) -> list[str]:
        """For Lightning's parser, in which later words override earlier ones."""
        options = self.options
        if any(word.partition("=")[0].endswith(".help") for word in options.words):
            return options.words  # the help of a class takes all words after it as its own
        words = [f"--config={recipes.dump(layer)}" for layer in self.start.layers]
        if options.data_class:
            words.append(f"--data={options.data_class}")
        words += options.words
        if options.data:
            words.append(f"--config={recipes.dump({'data': {'init_args': options.data}})}")
        if options.init_from:
            words.append(f"--config={recipes.dump({'init_from': options.init_from})}")
        words.append(_APPLY_ENTRIES)
        # Anywhere but last, it would print at the next --config.
        return sorted(words, key=lambda word: word.startswith("--print_config"))

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        options = self.options
        words = self._words()
        for name in set(dir(certlight)) & set(re.findall(r"\w+", " ".join(words))):
            getattr(certlight, name)  # the parser knows a class by its short name only once it is imported
        self.config = parser.parse_args(words)
        self.config.pop("config", None)
        if options.command != "fit" and not options.ckpt_path:
            raise InputError(f"{options.command} needs trained weights; give --ckpt_path FILE")
        if self.config.init_from and not self.file:  # a config file names it
            self.file = Path(self.config.init_from).expanduser()
            self.saved = self._read(self.file)
        if options.tolerance is not None:
            table_options.set_tolerance(self.config, options.tolerance)
        run_settings.follow_sigma(self.config, self.start.layers, options)

    def instantiate_classes(self) -> None:
        """The data comes first, since our networks take their sizes from it."""
        data = self._own_data() if self.config.data.class_path in checkpoints.OWN_DATA else None
        if self.options.change:
            table_options.set_change(self.config, data, self.options.change, self.options.limits)
        self.settings = run_settings.parts_of(yaml.safe_load(self.parser.dump(self.config, skip_none=False)))
        self._compare_with_checkpoint(data)
        config = self.config.clone()
        if data:
            config.pop("data")
        limit: Any = nullcontext()
        if self.file and self.start.inherited and not self.options.trust:
            checkpoints.check_shape(self.file, self.settings["model"]["network"])
            limit = weights.no_larger_than(self.file)
        with limit:
            self.config_init = self.parser.instantiate(config)
        self.datamodule = data or self.config_init.data
        if not data and isinstance(self.datamodule, ImageData):
            self._recall(self.datamodule)
        self.model = self.config_init.model
        self.trainer = self.instantiate_trainer()

    def _own_data(self) -> ImageData:
        arguments = self.config.data.init_args
        arguments.source = canonical(arguments.source)
        if "data_dir" in arguments:
            arguments.data_dir = str(Path(arguments.data_dir).expanduser().resolve())
        data = classes.build(self.config.data.as_dict())
        self._recall(data)
        if self.options.command == "predict":  # the checkpoint has the sizes, and new rows need no labels
            data.reading = replace(data.reading, may_lack_label=True)
            return data
        parts = self._shipped_parts()
        sizes = data.network_arguments() if parts else {}
        for arguments in parts:
            for name, value in sizes.items():
                if name in arguments and arguments[name] is None:
                    arguments[name] = value
        return data

    def _shipped_parts(self) -> list[Namespace]:
        """The arguments of the network and of a regression's loss, if those are ours."""
        network, objective = self.config.model.network, self.config.model.objective
        parts = [network, objective] if objective and "target_std" in objective.get("init_args", ()) else [network]
        return [part.get("init_args", Namespace()) for part in parts if part.class_path.startswith("certlight.")]

    def _recall(self, data: ImageData) -> None:
        """Before anything is read, the data module learns the columns, classes and samples of the earlier run."""
        data.only_evaluated = self.options.command != "fit"
        if state := checkpoints.trained_on(self.saved):
            earlier_data = run_settings.stored_settings(self.saved).get("data")
            data.load_state_dict(recalled(state, earlier_data, data.source))

    def _compare_with_checkpoint(self, data: ImageData | None) -> None:
        before = run_settings.stored_settings(self.saved)
        if not self.options.ckpt_path or not before:
            return
        if self.options.resuming:
            resuming.check_same_run(before, self.settings, runs.logged_names(self.options.ckpt_path))
        else:
            resuming.check_same_network(before, self.settings)
        seen = checkpoints.trained_on(self.saved)
        if not data or not seen:
            return
        same_source = classes.arguments_of(before["data"]).get("source") == data.source
        if (self.options.resuming or same_source) and seen["sha256"] != data.state_dict()["sha256"]:
            raise InputError(
                f"the training samples in {data.source} are not the checkpoint's, so its splits would mix; restore "
                "them, or start a new run without --ckpt_path"
            )

    def after_instantiate_classes(self) -> None:
        self.model.config = self.settings
        self.model.configure_optimizers()  # a bad setting is refused before the run's folder is made
        self.model.check_callbacks(entries_of(self.config_init.trainer.callbacks))
        self.model.adopt_domain(self.datamodule)
        if self.file and not self.options.ckpt_path:
            self._start_from(self.file)

    def _start_from(self, file: Path) -> None:
        try:
            weights.load_weights(file, self.model.network, self.saved)
        except weights.MisfitError as error:
            raise InputError(f"{error}; set --model.network to match it") from None
        except weights.AmbiguousError as error:
            raise InputError(f"{error}; save the weights that you mean in a file of their own") from None
        if isinstance(self.datamodule, ImageData) and self.datamodule.state_dict().get("kept_apart"):
            print(f"note: what {file} was trained on stays out of the validation and test splits", file=sys.stderr)

    def instantiate_trainer(self, **kwargs: Any) -> pl.Trainer:
        given = self.config_init.trainer
        root = str(given.default_root_dir or "runs")
        if given.logger is not False:
            if self.options.command == "fit":
                kwargs["logger"] = runs.loggers(entries_of(given.logger), root, self.start.name, self.options.ckpt_path)
            else:
                kwargs["logger"] = runs.loggers(entries_of(given.logger), root, self.options.command, None)
        if given.accelerator == "auto" and torch.cuda.device_count() and not usable_gpus():
            kwargs["accelerator"] = "cpu"
        elif given.accelerator in ("gpu", "cuda") and (problem := cuda_problem()):
            raise InputError(f"the GPU cannot be used ({problem}); mend its driver, or give --trainer.accelerator cpu")
        plugins = entries_of(given.plugins)
        if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
            plugins.append(keeping.WholeFiles())
        root = runs.root_for_job(root, self.settings)
        return super().instantiate_trainer(
            callbacks=self._callbacks(), plugins=plugins, default_root_dir=root, **kwargs
        )

    def _callbacks(self) -> list[pl.Callback]:
        given = self.config_init.trainer
        callbacks = entries_of(given.callbacks)
        if given.enable_progress_bar is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
            callbacks.append(Progress())
        if self.options.command != "fit":
            return callbacks
        if given.enable_checkpointing is not False:
            validation_period = given.check_val_every_n_epoch or 1
            # A regression that ignores its inputs is the steadiest, so the certified share does not tell the best.
            judges = callbacks if self.config_init.model.classifies else []
            callbacks += keeping.checkpoints(judges, validation_period, shared_folder=given.logger is False)
        if not given.fast_dev_run:
            resumed = run_settings.stored_settings(self.saved) if self.options.resuming else {}
            callbacks.append(runs.ConfigFile(self.settings, resumed))
        return callbacks

    def execute(self) -> None:
        if self.options.command == "predict":
            self._predict()
            return
        writes = self.trainer.is_global_zero and not self.config.trainer.fast_dev_run
        logger = self.trainer.logger if writes else None
        with runs.claimed(logger):
            if self.options.command != "fit":
                self._call_trainer(verbose=False)
            else:
                if self.options.ckpt_path and isinstance(logger, CSVLogger):
                    runs.keep_history(logger, self.options.ckpt_path, self.saved)
                self._call_trainer()
        if self.trainer.is_global_zero:
            self._print_results()

    def _call_trainer(self, **arguments: Any) -> Any:
        method = getattr(self.trainer, self.options.command)
        arguments |= {"ckpt_path": self.options.ckpt_path, "weights_only": not self.options.trust}
        try:
            with redirect_stdout(sys.stderr):
                return method(self.model, datamodule=self.datamodule, **arguments)
        except MisconfigurationException as error:
            raise InputError(first_line(error)) from None

    def _print_results(self) -> None:
        metrics = sorted(self.trainer.callback_metrics.items())
        shown = {name: f"{float(value):.4g}" for name, value in metrics if not name.startswith("train/")}
        for callback in self.trainer.checkpoint_callbacks if self.options.command == "fit" else ():
            if path := getattr(callback, "best_model_path", None):
                later = getattr(callback, "uncertified", False)
                note = " (later weights than those that were certified)" if later else ""
                shown[f"{Path(path).stem} checkpoint"] = path + note
        print("\n".join(f"{name:<34} {value}" for name, value in shown.items()))

    def _predict(self) -> None:
        """Prints the class or the estimates of each test sample, one a line."""
        if self.trainer.world_size > 1:
            raise InputError("predict prints the classes in order, from one device; give --trainer.devices 1")
        outputs = torch.cat(self._call_trainer())
        if self.model.classifies:
            print(*outputs.argmax(1).tolist(), sep="\n")
        else:
            print(*(",".join(f"{value:.9g}" for value in row) for row in outputs.flatten(1).tolist()), sep="\n")


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Warnings as one line each, without Lightning's advertisements and its advice on loaders that are not slow."""
    for name in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        for pattern in _NOISE:
            warnings.filterwarnings("ignore", pattern)
        warnings.showwarning = lambda message, *_, **__: print(f"\nwarning: {str(message).strip()}", file=sys.stderr)
        yield
