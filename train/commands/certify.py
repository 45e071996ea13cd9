"""`certify MODEL`: run certifiers on test samples, and keep each record as it comes."""

from __future__ import annotations

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jsonargparse import Namespace

from certify.errors import InputError, first_line
from train.commands import importing, methods
from train.commands.parsing import Parser, count, number, numbers, span

if TYPE_CHECKING:
    from certify.certifier import Certifier
    from certify.records import Record
    from certify.results import ResultFolder
    from train.commands.inputs import Inputs
    from train.commands.team import Team


def parser() -> Parser:
    result = Parser(
        prog="certlight certify",
        usage="%(prog)s MODEL [OPTIONS]",
        description="Certify a model on test samples. An option that is left out takes the value that the "
        "checkpoint's run tracked with, or else the one in brackets. Run the same command again to resume.",
    )
    add = result.add_argument
    add("model", metavar="MODEL", help="a .ckpt, an .onnx file, or a state dict with --network")
    add("--method", choices=list(methods.METHODS), help="[what the run tracked, and what --eps or --sigma implies]")
    add("--network", metavar="CLASS", help="the class path of a state dict's network, or of your own LightningModule")
    add("--trust", action="store_true", help="let the checkpoint import and run code that is not certlight's")

    add = result.add_argument_group("Data").add_argument
    add("--data", help="digits, mnist, fashion_mnist, cifar10, an .npz file or an image folder [the run's]")
    add("--data_dir", metavar="DIR", help="where a named data set lies")
    add("--samples", type=count, metavar="N", help="a seeded random subset of the test split [all of it]")
    add("--indices", help="positions in the test split: 0:500, 0:10000:20 or 3,17,40:50")

    add = result.add_argument_group("Threat").add_argument
    add("--eps", nargs="+", help="one or several radii of the allowed ball, in pixels of [0, 1]: 0.1 or 2/255")
    add("--norm", choices=["inf", "2", "1"], help="of that ball [inf; lipschitz and each noise have their own]")
    add("--brightness", nargs=2, metavar="B", help="in place of --eps: the range of b in clip(c·x + b), as -0.2 0.2")
    add("--contrast", nargs=2, metavar="C", help="in place of --eps: the range of c, as 0.8 1.2")
    add("--arithmetic", choices=["float32", "real"], help="certify every float32 run, or real numbers [float32]")

    add = result.add_argument_group("Methods exact, smt, lp, crown and ibp, for the network itself").add_argument
    add("--objective", choices=["decide", "margin", "radius"], help="the verdict, least margin or distortion [decide]")
    add("--target", type=int, metavar="CLASS", help="with --objective margin: the one class that it is against [all]")
    add("--solver", choices=["cbc", "highs"], help="[cbc]")
    add("--trust_solver", type=bool, help="where the proof is slow, accept the MILP's verdict unconfirmed [false]")
    add("--search", choices=["auto", "milp", "branching"], help="the exact method's last stage [auto]")
    add("--attack", type=bool, help="look for counterexamples by gradient descent first [true]")
    add("--timeout", type=number, metavar="SECONDS", help="for each sample; a longer one retries the unknowns [60]")
    add("--workers", type=count, metavar="N", help="solver processes for each device [its share of the cores]")

    add = result.add_argument_group("Methods smoothing and predict, for the smoothed classifier").add_argument
    add("--sigma", type=number, help="the noise's standard deviation [the training's]")
    add("--noise", choices=["gaussian", "discrete", "laplace", "uniform"], help="[gaussian]")
    add("--n0", type=count, help="draws that choose the class [100]")
    add("--n", type=count, help="draws that are counted [100000; 1000 for predict]")
    add("--alpha", type=number, help="the probability that a sample's certificate is wrong [0.001]")
    add("--radius", nargs="+", help="test only these radii, and stop drawing once they are decided")
    add("--two_sided", type=bool, help="bound the runner-up class too [false]")
    add("--shared_noise", type=bool, help="the same draws for all images: faster, but failures correlate [true]")
    add("--batch_size", type=count, metavar="N", help="noisy inputs in a forward pass [chosen for the device]")
    add("--precision", choices=["32", "bf16", "16"], help="of the network, never of the noise [32]")
    add("--compile", type=bool, help="use torch.compile [false]")

    add = result.add_argument_group("Run").add_argument
    add("--devices", type=count, metavar="N", help="GPUs, or CPU processes if there is no GPU [1]")
    add("--seed", type=int, help="for --samples, the attack and the noise [0]")
    add("--out", metavar="DIR", help="the result folder [results/MODEL-HASH, from the weights, data and settings]")
    return result


def main(argv: list[str]) -> None:
    args = parser().parse_args(argv)
    given = {key: args[key] for key in sorted(methods.OPTIONS) if args[key] is not None}
    given |= {key: numbers(given[key]) for key in ("eps", "radius") if key in given}
    given |= {key: span(given[key]) for key in ("brightness", "contrast") if key in given}
    if args.method:
        methods.check_options([args.method], given)
    if not 0 <= (args.seed or 0) < 2**32:
        raise InputError(f"--seed {args.seed} is out of range; give a whole number from 0 to {2**32 - 1}")
    args.model = str(Path(args.model).expanduser())
    if not Path(args.model).is_file():
        raise InputError(f"{args.model} is not a file; give the path of a .ckpt or an .onnx file")
    if (args.devices or 1) > (most := max(8, os.cpu_count() or 1)):
        raise InputError(f"--devices {args.devices} is more than this machine can use; give at most {most}")
    from train.commands.team import launch

    launch(Job(args, given), args.devices or 1)


class Job:
    """The command, as each process runs it."""

    inputs: Inputs
    certifiers: list[Certifier]

    def __init__(self, args: Namespace, given: dict[str, Any]) -> None:
        self.args, self.given = args, given

    def __call__(self, team: Team) -> None:
        with importing():
            from train.commands.inputs import import_loader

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
        from train.commands.inputs import claim_device, load_inputs

        self.inputs = load_inputs(self.args, stack.enter_context(claim_device(team.local_rank, team.local_size)))
        self.certifiers = methods.choose_certifiers(self.args.method, self.given, self.inputs)
        for certifier in self.certifiers:
            stack.enter_context(certifier).check(self.inputs.network, self.inputs.x)
        self.inputs.check_classes(self.args.target)
        return self.inputs.fingerprint(self._settings())

    def _settings(self) -> dict[str, dict[str, Any]]:
        return {certifier.method: certifier.settings() for certifier in self.certifiers}

    def _lead(self, team: Team) -> None:
        from certify.results import ResultFolder
        from certify.summary import SMOOTHED
        from train.commands.display import print_results, say

        inputs, settings = self.inputs, self._settings()
        out = Path(self.args.out).expanduser() if self.args.out else inputs.default_folder(settings)
        with ResultFolder(out, inputs.model, inputs.data, settings) as folder:
            try:
                for certifier in self.certifiers:
                    self._certify(team, certifier, folder)
            except OSError as error:
                raise OSError(f"{first_line(error)}; {out} keeps what is done, and the same command goes on") from None
        say(inputs.model["name"] + " on {samples} of {size} samples of {name}".format(**inputs.data))
        for method in settings:
            print_results(method, folder.summary["methods"][method], folder.records[method].values())
        if len({method in SMOOTHED for method in settings}) > 1:
            say("\nThe network and the smoothed classifier are two classifiers: a certificate holds only for its own.")
        say(f"\nResults are in {out}")

    def _certify(self, team: Team, certifier: Certifier, folder: ResultFolder) -> None:
        from train.commands.display import progress, say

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
