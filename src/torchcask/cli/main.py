"""The commands and their options."""

import contextlib
import importlib
import json
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from torchcask.archive.bases import with_bases
from torchcask.archive.store import Store
from torchcask.cli.streams import OutputError, guard_streams
from torchcask.cli.terminal import complain, note, progress_bar, say
from torchcask.errors import AccessError, CaskError, CaskWarning, UsageError, about
from torchcask.records.locations import display_name
from torchcask.version import __version__

app = typer.Typer(
    help="PyTorch programs and checkpoints in one file. FILE is a path or a URL.",
    epilog="Example: torchcask inspect model.cask",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

File = Annotated[str, typer.Argument(metavar="FILE", show_default=False)]
Storage = Annotated[
    list[str] | None,
    typer.Option("--storage-option", metavar="KEY=VALUE", help="For a URL's fsspec back end."),
]
Base = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE", help="The file that it is stored against. Repeat it for a chain."),
]
Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import", metavar="MODULE", help="Import it first, for its operators or classes."
    ),
]
Allow = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="An operator or namespace that the file may call."),
]


Trust = Annotated[
    bool, typer.Option("--trust", help="Let the pickles and code in another format's file run.")
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="[NAME=]PATH",
        help="A .safetensors, .npy or .npz. Left out, inputs are random.",
    ),
]
Jit = Annotated[bool, typer.Option(help="--no-jit loads TorchScript as plain modules.")]


def _options(pairs: list[str] | None) -> dict[str, Any]:
    options = {}
    for pair in pairs or ():
        key, equals, text = pair.partition("=")
        if not equals:
            raise UsageError("a --storage-option is KEY=VALUE, as in anon=true.")
        try:
            options[key] = json.loads(text)
        except ValueError:
            options[key] = text
    return options


def _import(modules: list[str] | None) -> None:
    if modules:
        sys.path.insert(0, os.getcwd())  # `python -m` does this too.
    for module in modules or ():
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UsageError(f"{module!r} cannot be imported ({error}). Install it.") from None


@contextlib.contextmanager
def _open_any(file: str, trust: bool, options: dict[str, Any]) -> Iterator[Store]:
    """Another format's file is seen as the cask that it would become."""
    from torchcask.conversion.sources import open_source_file

    with contextlib.ExitStack() as stack:
        with about(display_name(file)):
            store = open_source_file(file, trust, options, stack).store
        yield store


def _exit_status(error: CaskError) -> int:
    """1 says that a file's contents are at fault."""
    return 2 if isinstance(error, AccessError | UsageError) else 1


def _version(wanted: bool) -> None:
    if wanted:
        say([f"torchcask {__version__}"])
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command(epilog="Example: torchcask inspect model.cask --graph")
def inspect(
    file: File,
    graph: Annotated[bool, typer.Option("--graph", help="Print the programs as code.")] = False,
    weights: Annotated[bool, typer.Option("--weights", help="List every weight.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    trust: Trust = False,
    imports: Imports = None,
    storage: Storage = None,
) -> None:
    """Show a file's programs or state, weights, attached files, versions and metadata.

    It also reads every format that convert does.
    """
    from torchcask.cli.report import summary_lines
    from torchcask.cli.summary import listing, summarize

    _import(imports)
    with _open_any(file, trust, _options(storage)) as store, store.reporting():
        summary = summarize(store)
        if graph:
            store.first_program()
            for name, program in summary["programs"].items():
                program["graph"] = list(listing(store, name, with_types=True))
    if as_json:
        print(json.dumps(summary, indent=2))
    elif graph:
        say(line for program in summary["programs"].values() for line in program["graph"])
    else:
        say(summary_lines(summary, weights))


@app.command(epilog="Example: torchcask verify models/*.cask")
def verify(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", show_default=False)],
    load: Annotated[bool, typer.Option("--load", help="Also build the module or state.")] = False,
    jit: Jit = True,
    device: Annotated[str | None, typer.Option(help="For --load, such as cpu.")] = None,
    base: Base = None,
    imports: Imports = None,
    allow: Allow = None,
    storage: Storage = None,
) -> None:
    """Check every byte, and the schema. Exits 0 if whole, 1 if damaged, 2 if it cannot read one."""
    status = 0
    options = _options(storage)
    if not load and (allow or device or not jit):
        raise UsageError("--allow, --device and --no-jit are for --load. Add it.")
    _import(imports)
    for file in files:
        try:
            store = with_bases(Store.open(file, options), base, options)
            with store, progress_bar(store.name) as start:
                store.verify(start(store.stored_bytes()))
                if load:
                    from torchcask.cli.run import load_once

                    load_once(store, device, allow or (), jit)
            say([f"{store.name}: ok"])
        except CaskError as error:
            complain("error", error)
            status = max(status, _exit_status(error))
    raise typer.Exit(status)


@app.command(epilog="Example: torchcask diff before.cask after.zip")
def diff(
    old: Annotated[str, typer.Argument(metavar="A", show_default=False)],
    new: Annotated[str, typer.Argument(metavar="B", show_default=False)],
    base: Base = None,
    trust: Trust = False,
    imports: Imports = None,
    storage: Storage = None,
) -> None:
    """Compare programs, state, files and weights. Exits 0 if equal, 1 if not, 2 on an error.

    Either file may also be in any format that convert reads.
    """
    from torchcask.cli.diff import differences

    options = _options(storage)
    _import(imports)
    try:
        with (
            _open_any(old, trust, options) as before,
            _open_any(new, trust, options) as after,
            progress_bar("comparing") as start,
        ):
            for store in before, after:
                with_bases(store, base, options)
            total = sum(before.manifest.nbytes(each.tensor) for each in before.manifest.weights)
            lines = list(differences(before, after, start(total)))
    except CaskError as error:
        complain("error", error)
        raise typer.Exit(2) from None
    say(lines or ["no differences"])
    raise typer.Exit(1 if lines else 0)


@app.command(epilog="Example: torchcask convert model.pt2 model.cask")
def convert(
    src: Annotated[str, typer.Argument(metavar="SRC", show_default=False)],
    dest: Annotated[str, typer.Argument(metavar="DEST", show_default=False)],
    layout: Annotated[
        str | None,
        typer.Option(
            help="cask, zip, zip-deflated, directory, protobuf, pt2, safetensors or torch. "
            "Left out, it follows DEST's suffix."
        ),
    ] = None,
    encoding: Annotated[str | None, typer.Option(help="json or protobuf.")] = None,
    program: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The one program to keep, or the method to export or check."
        ),
    ] = None,
    compress: Annotated[
        bool, typer.Option("--compress", help="Compress the weights without loss.")
    ] = False,
    base: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE",
            help="The file to store DEST against, and that SRC may need. Repeat it for a chain.",
        ),
    ] = None,
    whole: Annotated[
        bool, typer.Option("--whole", help="Use --base only to read SRC: DEST will need none.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Run SRC and the result, and keep it if they agree.")
    ] = False,
    inputs: Inputs = None,
    trust: Trust = False,
    force: Annotated[bool, typer.Option("--force", help="Replace DEST.")] = False,
    imports: Imports = None,
    allow: Allow = None,
    storage: Storage = None,
) -> None:
    """Convert between layouts, and from or to the formats of torch and safetensors."""
    from torchcask import conversion

    _import(imports)
    example = None
    if inputs:
        from torchcask.calling.inputs import Given

        example = Given(inputs, note)
    lines: list[str] = []
    with progress_bar("converting") as start:
        conversion.convert(
            src,
            dest,
            layout=layout,
            encoding=encoding,
            program=program,
            compress=compress,
            base=base,
            whole=whole,
            check=check,
            example=example,
            trust=trust,
            force=force,
            allow=allow or (),
            storage_options=_options(storage),
            progress=start,
            report=lines.append,
        )
    say(lines)


@app.command(epilog="Example: torchcask extract model.cask assets --name tokenizer.json")
def extract(
    file: File,
    folder: Annotated[str, typer.Argument(metavar="FOLDER", show_default=False)],
    names: Annotated[
        list[str] | None,
        typer.Option("--name", metavar="NAME", help="An attached file. Left out, all of them."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that exist.")] = False,
    storage: Storage = None,
) -> None:
    """Write the attached files into a folder."""
    from torchcask.cli.extract import extract as extract_files

    with Store.open(file, _options(storage)) as store:
        say(extract_files(store, folder, names or (), force))


@app.command(epilog="Example: torchcask run model.cask --input batch.npz --output out.safetensors")
def run(
    file: File,
    inputs: Inputs = None,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="PATH", help="A .safetensors, .npy or .npz to write."
        ),
    ] = None,
    program: Annotated[
        str | None, typer.Option(metavar="NAME", help="The program or method.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="Such as cpu or cuda.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="For random inputs.")] = 0,
    base: Base = None,
    jit: Jit = True,
    imports: Imports = None,
    allow: Allow = None,
    storage: Storage = None,
) -> None:
    """Call a program, and print its outputs and the time."""
    storage_options = _options(storage)
    with with_bases(Store.open(file, storage_options), base, storage_options) as store:
        from torchcask.cli.run import RunOptions, run_program

        _import(imports)
        options = RunOptions(
            program=program,
            inputs=inputs or (),
            output=output,
            device=device,
            allow=allow or (),
            seed=seed,
            jit=jit,
        )
        say(run_program(store, options))


@app.command(epilog="Example: torchcask view model.cask --output model.html")
def view(
    file: File,
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", metavar="PAGE", help="Write the page there, and do not open it."
        ),
    ] = None,
    storage: Storage = None,
) -> None:
    """Draw the graph and the weights on one offline page, and open it in the browser."""
    from torchcask.cli.view.page import render, show, write

    with Store.open(file, _options(storage)) as store, store.reporting():
        page = render(store)
    with about(output or "the page"):
        say([f"wrote {write(page, output) if output else show(page)}"])


def main() -> None:
    guard_streams()
    warnings.simplefilter("always", CaskWarning)
    warnings.showwarning = lambda message, *_, **__: complain("warning", message)
    try:
        try:
            app(prog_name="torchcask")
        finally:
            sys.stdout.flush()
    except OutputError as error:
        if not error.reader_left:  # `head` leaves when it has enough, and that is no fault.
            complain("error", f"the output cannot be written: {error}.")
        sys.exit(2)
    except CaskError as error:
        complain("error", error)
        sys.exit(_exit_status(error))
