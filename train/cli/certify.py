"""`certify MODEL`: run certifiers on test samples, and keep each record as it comes."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jsonargparse import Namespace

from certlight.certify.errors import InputError, RunError, first_line
from certlight.certify.methods import kind_of
from certlight.certify.methods import methods as all_methods
from certlight.certify.phrases import flat
from certlight.train.cli import gate, importing, methods, options
from certlight.train.cli.models import model_files
from certlight.train.cli.parsing import Parser, count
from certlight.train.cli.runner import Runner, only_follows, start_importing, under_torchrun, unwinding_on_sigterm

if TYPE_CHECKING:
    from certlight.certify.certifier import Certifier, Task
    from certlight.certify.results.folder import ResultFolder
    from certlight.certify.results.records import Record
    from certlight.train.cli.inputs import Inputs


class Outcome(NamedTuple):
    """Of one model. Without `--require`, it has `passed`."""

    file: Path
    summary: dict[str, Any]
    passed: bool


def parser() -> Parser:
    result = Parser(
        prog="certlight certify",
        usage="%(prog)s MODEL [MODEL ...] [OPTIONS]",
        description="Certify a model on test samples. An option that is left out takes the value that the "
        "checkpoint's run tracked with, or else the one in brackets. Run the same command again to resume.",
    )
    add = result.add_argument
    add(
        "models",
        nargs="+",
        metavar="MODEL",
        help="a .ckpt or an .onnx file, a run for all its checkpoints, or with --network a state dict or safetensors",
    )
    add("--method", choices=list(all_methods()), help="[what the run tracked, and what --eps or --sigma implies]")
    options.add_model_and_data(result)
    options.add_options(result)
    add = result.add_argument_group("Two runs, in place of the label").add_argument
    add("--same_as", metavar="OTHER", help="a second model must give the same class, or outputs within --tolerance")
    add("--protected", nargs="+", metavar="NAME", help="the class must stay, whatever these columns are")
    add("--monotone", nargs="+", metavar="NAME=+", help="the output never falls (+) or rises (-) as this column rises")
    add("--everywhere", action="store_true", help="ask on the columns' whole ranges, and give the share that is proved")
    add = result.add_argument_group("The columns, for --change, --protected, --monotone and --everywhere").add_argument
    add("--whole", nargs="*", metavar="NAME", help="cover only whole numbers in these columns [the run's]")
    add("--limits", nargs="+", metavar="NAME=LOW:HIGH", help="a column moves no further; one end may be left out")
    add = result.add_argument_group("The run").add_argument
    add("--devices", type=count, metavar="N", help="GPUs, or CPU processes if there is no GPU [1]")
    add("--cluster", metavar="ADDRESS", help="a running Dask cluster, whose workers do the work [none]")
    add("--out", metavar="DIR", help="the result folder, or for several models their parent [results/RUN-MODEL-HASH]")
    add("--require", type=gate.share, metavar="SHARE", help="exit with status 3 if a smaller share is certified")
    add("--proofs", action="store_true", help="keep the network, the samples and a proof of each verdict, for `check`")
    return result


def main(argv: list[str]) -> None:
    args = parser().parse_args(argv)
    if only_follows():
        start_importing()
        from certlight.train.cli.clusters import follow

        with unwinding_on_sigterm():
            follow()
        return
    given = options.given_options(args)
    two_runs = _two_runs(args)
    names_columns = "change" in given or two_runs in ("protected", "monotone") or args.everywhere
    for option in ("whole", "limits"):
        if args[option] is not None and not names_columns:
            raise InputError(f"--{option} goes with --change, --protected, --monotone or --everywhere; leave it out")
    if args.method:
        methods.check_options([args.method], given)
    if not 0 <= (args.seed or 0) < 2**32:
        raise InputError(f"--seed {args.seed} is out of range; give a whole number from 0 to {2**32 - 1}")
    files = model_files(args.models)
    if (args.devices or 1) > (most := max(8, os.cpu_count() or 1)):
        raise InputError(f"--devices {args.devices} is more than this machine can use; give at most {most}")
    # A folder may hold one checkpoint today and two tomorrow, so it always counts as several.
    several = len(args.models) > 1 or Path(args.models[0]).expanduser().is_dir()
    if two_runs and args.everywhere:
        _everywhere(two_runs, files, args, given, several)
        return
    with unwinding_on_sigterm(), _runner(args.devices or 1, args.cluster) as runner:
        answer = partial(_compare, two_runs) if two_runs else partial(_certify_model, runner)
        outcomes = [answer(file, args, given, several) for file in files]
    if len(outcomes) > 1:
        from certlight.train.cli.display import print_overview

        print_overview({str(outcome.file): outcome.summary for outcome in outcomes})
    if not all(outcome.passed for outcome in outcomes):
        sys.exit(gate.MISSED)


def _two_runs(args: Namespace) -> str | None:
    """The option that asks about two runs, if one does."""
    asked = [option for option in ("same_as", "protected", "monotone") if args[option] is not None]
    if len(asked) > 1:
        raise InputError(f"--{asked[0]} and --{asked[1]} are two questions; ask each in a command of its own")
    if args.everywhere and not asked:
        raise InputError("--everywhere needs a question; give --protected, --monotone or --same_as")
    if asked and ((args.devices or 1) > 1 or args.cluster or under_torchrun()):
        raise InputError(f"--{asked[0]} runs in one process; leave out --devices and --cluster")
    return next(iter(asked), None)


def _runner(devices: int, cluster: str | None) -> AbstractContextManager[Runner]:
    """Dask is imported only if there is more than one process."""
    if cluster and (devices > 1 or under_torchrun()):
        raise InputError("--cluster brings its own workers; leave out --devices, and do not start it with torchrun")
    if not cluster and devices == 1 and not under_torchrun():
        return nullcontext(Runner())
    if not cluster:
        start_importing()
    from certlight.train.cli import clusters

    if cluster:
        return clusters.running(cluster)
    return clusters.of_ranks() if under_torchrun() else clusters.local(devices)


def _certify_model(runner: Runner, file: Path, args: Namespace, given: dict[str, Any], several: bool) -> Outcome:
    with importing():
        from certlight.certify.results.folder import ResultFolder
        from certlight.train.cli.columns import with_change_by_place
        from certlight.train.cli.inputs import import_loader, load_inputs

        import_loader(file)
    args.model = str(file)
    try:
        inputs = load_inputs(args, given)
        given = with_change_by_place(args, given, inputs)
        certifiers = methods.choose_certifiers(args.method, given, inputs)
        device = runner.place(inputs)
        tasks = {certifier: inputs.task_for(certifier, device) for certifier in certifiers}
        entries: dict[str, dict[str, Any]] = {
            certifier.method: certifier.entry(task) | {"radii": methods.tracked_radii(certifier.method, inputs)}
            for certifier, task in tasks.items()
        }
        gated = {} if args.require is None else gate.gated_radii(entries, given, inputs)
    except InputError as error:
        raise InputError(f"{file}: {error}") if several and str(file) not in str(error) else error from None

    out = Path(args.out or "results").expanduser()
    settings = {method: entry["settings"] for method, entry in entries.items()}
    if several or not args.out:
        out = inputs.folder_in(out, settings)
    runner.prepare(inputs, args.network)
    with ResultFolder(out, *inputs.described(args.proofs), settings, earlier=inputs.earlier_hashes) as folder:
        try:
            if args.proofs:
                inputs.keep_in(folder, tasks)
            computed = {}
            for certifier, task in tasks.items():
                entry = entries[certifier.method]
                folder.begin(certifier.method, {key: value for key, value in entry.items() if key != "settings"})
                computed[certifier.method] = _certify(runner, inputs, certifier, task, folder, args)
        except (OSError, RunError) as error:
            raise RunError(f"{first_line(error)}; {out} keeps what is done, and the same command goes on") from None
    return _concluded(inputs, folder, computed, gated, args, several)


def _compare(option: str, file: Path, args: Namespace, given: dict[str, Any], several: bool) -> Outcome:
    with importing():
        from certlight.train.cli.two_runs import compare

    args.model = str(file)
    inputs, folder, records = compare(option, args, given, several)
    method = args.method or "exact"
    return _concluded(inputs, folder, {method: records}, {} if args.require is None else {method: None}, args, several)


def _everywhere(option: str, files: list[Path], args: Namespace, given: dict[str, Any], several: bool) -> None:
    with importing():
        from certlight.train.cli.everywhere import answer

    passed = [answer(option, file, args, given, several) for file in files]
    if not all(passed):
        sys.exit(gate.MISSED)


def _concluded(
    inputs: Inputs,
    folder: ResultFolder,
    computed: dict[str, list[Record]],
    gated: dict[str, float | None],
    args: Namespace,
    several: bool,
) -> Outcome:
    """Prints the results, and the gate's verdicts."""
    from certlight.train.cli.display import say

    _print(inputs, folder, computed, args.proofs)
    verdicts = [gate.judge(args.require, method, radius, computed[method]) for method, radius in gated.items()]
    for _, sentence in verdicts:
        say(sentence, style="bold")
    if several:
        say()
    return Outcome(Path(args.model), folder.summary, passed=all(met for met, _ in verdicts))


def _certify(
    runner: Runner, inputs: Inputs, certifier: Certifier, task: Task, folder: ResultFolder, args: Namespace
) -> list[Record]:
    """Returns the records that were computed now: those that the folder lacked, and for a gate all."""
    from certlight.certify.certifier import Run
    from certlight.train.cli.display import say
    from certlight.train.cli.tally import Tally

    method = certifier.method
    if warning := certifier.mismatch(inputs.run.sigma, inputs.run.noise):
        say(f"warning: {warning}", stderr=True)
    kept = folder.records[method] if args.require is None else {}
    todo = [index for index in inputs.indices if index not in kept]
    tally = Tally(method, len(inputs.indices), kept.values())
    run = Run(proofs=args.proofs, on_work=tally.add_work)
    with tally, closing(runner.records(certifier, task, inputs, todo, run)) as records:
        for record in records:
            image = None if record.counterexample is None else inputs.image(record.index)
            folder.add(method, inputs.in_data_layout(record), image)
            tally.add(record)
    folder.finish(method)
    return [folder.records[method][index] for index in todo]


def _print(inputs: Inputs, folder: ResultFolder, computed: dict[str, list[Record]], proofs: bool) -> None:
    from certlight.train.cli.display import print_changes, print_results, say

    run_data = (inputs.run.data or {}).get("init_args", {})
    scales = (folder.summary["methods"][method]["settings"].get("eps_scale", 1) for method in computed)
    is_scaled = all(set(flat(scale)) - {0, 1} for scale in scales)  # a 0 alone only holds a category still
    in_deviations = run_data.get("eps_scale") == "std" and is_scaled and "eps_scale" not in inputs.domain
    say(inputs.model["name"] + " on {samples} of {size} samples of {name}".format(**inputs.data))
    if gate.lacks_labels(inputs, {method: folder.summary["methods"][method] for method in computed}):
        done = "attacked" if "attack" in computed else "certified"
        say(f"There are no labels, so the model's own predictions are {done}, right or wrong.")
    if inputs.trained_on:
        say(f"The model was trained or validated on {inputs.trained_on} of them, so these figures are too good.")
    if in_deviations:
        say("ε is in standard deviations of each column.")
    for method, fresh in computed.items():
        print_results(method, folder.summary["methods"][method], folder.records[method].values())
        print_changes(folder.changes(method))
        if kept := len(inputs.indices) - len(fresh):
            which = f"{kept} of these records were" if fresh else "Nothing was computed: all were"
            say(f"{which} read from the folder, unchecked. To compute them again, give another --out.")
    if len({kind_of(method).smoothed for method in computed}) > 1:
        say("\nThe network and the smoothed classifier are two classifiers: a certificate holds only for its own.")
    bare = [method for method in computed if proofs and folder.has_bare_certificates(method)]
    if proofs and not bare and not any(map(folder.lacks_network, computed)):
        say(f"\nResults are in {folder.path}, and `certlight check` confirms them from there")
    else:
        say(f"\nResults are in {folder.path}")
    if bare:
        names = " and ".join(bare)
        say(f"warning: certificates of {names} have no proofs, so `check` cannot confirm them", stderr=True)
