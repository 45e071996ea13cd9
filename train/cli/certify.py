"""`certify MODEL`: run certifiers on test samples, and keep each record as it comes."""

from __future__ import annotations

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jsonargparse import Namespace

from certlight.certify.errors import InputError, first_line
from certlight.certify.methods import kind_of
from certlight.certify.methods import methods as all_methods
from certlight.train.cli import importing, methods, options
from certlight.train.cli.parsing import Parser, count

if TYPE_CHECKING:
    from certlight.certify.certifier import Certifier
    from certlight.certify.results.folder import ResultFolder
    from certlight.certify.results.records import Record
    from certlight.train.cli.inputs import Inputs
    from certlight.train.cli.team import Team


def parser() -> Parser:
    result = Parser(
        prog="certlight certify",
        usage="%(prog)s MODEL [OPTIONS]",
        description="Certify a model on test samples. An option that is left out takes the value that the "
        "checkpoint's run tracked with, or else the one in brackets. Run the same command again to resume.",
    )
    add = result.add_argument
    add("model", metavar="MODEL", help="a .ckpt or an .onnx file, or with --network a state dict or safetensors")
    add("--method", choices=list(all_methods()), help="[what the run tracked, and what --eps or --sigma implies]")
    options.add_model_and_data(result)
    options.add_options(result)
    add = result.add_argument_group("The run").add_argument
    add("--devices", type=count, metavar="N", help="GPUs, or CPU processes if there is no GPU [1]")
    add("--out", metavar="DIR", help="the result folder [results/MODEL-HASH, from the weights, data and settings]")
    return result


def main(argv: list[str]) -> None:
    args = parser().parse_args(argv)
    given = options.given_options(args)
    if args.method:
        methods.check_options([args.method], given)
    if not 0 <= (args.seed or 0) < 2**32:
        raise InputError(f"--seed {args.seed} is out of range; give a whole number from 0 to {2**32 - 1}")
    args.model = str(Path(args.model).expanduser())
    if not Path(args.model).is_file():
        raise InputError(f"{args.model} is not a file; give the path of a .ckpt or an .onnx file")
    if (args.devices or 1) > (most := max(8, os.cpu_count() or 1)):
        raise InputError(f"--devices {args.devices} is more than this machine can use; give at most {most}")
    from certlight.train.cli.team import launch

    launch(Job(args, given), args.devices or 1)


class Job:
    """The command, as each process runs it."""

    inputs: Inputs
    certifiers: list[Certifier]

    def __init__(self, args: Namespace, given: dict[str, Any]) -> None:
        self.args, self.given = args, given

    def __call__(self, team: Team) -> None:
        with importing():
            from certlight.train.cli.inputs import import_loader

            import_loader(Path(self.args.model))
        with ExitStack() as stack:
            team.agree(partial(self._load, team, stack))
            if not team.rank:
                self._lead(team)
                return
            for certifier in self.certifiers:
                team.run(certifier.method, [], partial(self.inputs.stream, certifier), lambda _: None)
                certifier.close()

    def _load(self, team: Team, stack: ExitStack) -> dict[str, str]:
        from certlight.train.cli.inputs import claim_device, load_inputs

        self.inputs = load_inputs(
            self.args, self.given, stack.enter_context(claim_device(team.local_rank, team.local_size))
        )
        self.certifiers = methods.choose_certifiers(self.args.method, self.given, self.inputs)
        for certifier in self.certifiers:
            stack.enter_context(certifier).check(self.inputs.network, self.inputs.x, self.inputs.y)
        self.inputs.check_classes()
        return self.inputs.fingerprint(self._settings())

    def _settings(self) -> dict[str, dict[str, Any]]:
        return {certifier.method: certifier.settings() for certifier in self.certifiers}

    def _lead(self, team: Team) -> None:
        from certlight.certify.results.folder import ResultFolder
        from certlight.train.cli.display import print_changes, print_results, say

        inputs, settings = self.inputs, self._settings()
        out = Path(self.args.out).expanduser() if self.args.out else inputs.default_folder(settings)
        with ResultFolder(out, inputs.model, inputs.data, settings) as folder:
            try:
                for certifier in self.certifiers:
                    self._certify(team, certifier, folder)
            except OSError as error:
                raise OSError(f"{first_line(error)}; {out} keeps what is done, and the same command goes on") from None
        say(inputs.model["name"] + " on {samples} of {size} samples of {name}".format(**inputs.data))
        if inputs.y is None and all(certifier.classifies for certifier in self.certifiers):
            say("There are no labels, so the model's own predictions are certified, right or wrong.")
        for method in settings:
            print_results(method, folder.summary["methods"][method], folder.records[method].values())
            print_changes(folder.changes(method))
        if len({kind_of(method).smoothed for method in settings}) > 1:
            say("\nThe network and the smoothed classifier are two classifiers: a certificate holds only for its own.")
        say(f"\nResults are in {out}")

    def _certify(self, team: Team, certifier: Certifier, folder: ResultFolder) -> None:
        from certlight.train.cli.display import progress, say

        inputs, method = self.inputs, certifier.method
        if warning := methods.noise_warning(certifier, inputs):
            say(warning, stderr=True)
        folder.begin(method, methods.facts_of(certifier, inputs))
        todo = [index for index in inputs.indices if index not in folder.records[method]]

        def write(record: Record) -> None:
            folder.add(method, record, None if record.counterexample is None else inputs.image(record.index))
            advance(record)

        with certifier, progress(method, len(inputs.indices), folder.records[method].values()) as advance:
            team.run(method, todo, partial(inputs.stream, certifier), write)
        folder.finish(method)
