"""The options that say which samples are read, and how. Imports no torch."""

from typing import get_args

from certlight.datamodules.reading import ChannelOrder, Transparency
from certlight.train.cli.parsing import Parser, count


def add_data_options(parser: Parser) -> None:
    add = parser.add_argument_group("The data").add_argument
    add("--data", help="digits, mnist, fashion_mnist, cifar10, an .npz, a .csv, an image or a folder [the run's]")
    add("--data_dir", metavar="DIR", help="where a named data set lies")
    add("--label", metavar="COLUMN", help="a table's classes; without any, the model's own predictions are certified")
    add("--ignore", nargs="+", metavar="COLUMN", help="a table's columns that are no inputs, such as an id")
    add("--header", nargs="+", metavar="NAME", help="all columns' names, for a table that has no line for them")
    add("--encoding", metavar="NAME", help="of a table's text, such as cp1252 or utf-16 [UTF-8]")
    add("--resize", type=count, nargs="+", metavar="SIDE", help="bring images to this side, or height and width")
    add("--samples", type=count, metavar="N", help="a seeded random subset of the test split")
    add("--indices", help="positions in the test split: 0:500, 0:10000:20 or 3,17,40:50")

    add = parser.add_argument_group("Where the files leave it open").add_argument
    orders = get_args(ChannelOrder)
    add("--classes", nargs="+", metavar="NAME", help="the classes in the order of the outputs [the model's, or sorted]")
    add("--pixel_max", type=float, metavar="WHITE", help="the numbers are pixels, and are divided by this: 255 or 1")
    add("--data_layout", choices=orders, help="where an array or a table's row has the channels")
    add("--layout", choices=orders, help="where the network takes the channels")
    add(
        "--transparency",
        choices=get_args(Transparency),
        help="the background of transparent images, or drop to ignore transparency",
    )
    add("--loader", choices=("normalised", "plain"), help="whether a data module has applied --mean and --std already")
