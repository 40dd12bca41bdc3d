"""The settings reference, from the fields of each model's config."""

from collections import defaultdict

from benchmarks.table import format_markdown_table
from common.utils.flags import Flag, list_flags
from rcnn_family.catalog import MODELS

HEADER = ("Flag", "Default", "Meaning")


def format_settings() -> str:
    """A section for each group of `--help`, with a table for each set of models in it."""
    flags: dict[tuple[str, str], Flag] = {}
    model_names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name in sorted(MODELS, key=lambda name: name != "faster-rcnn"):
        for flag in list_flags(MODELS[name].get_config()):
            flags.setdefault((flag.group, flag.name), flag)
            model_names[flag.group, flag.name].append(name)
    tables = defaultdict(list)
    for key, flag in flags.items():
        is_sequence = isinstance(flag.default, tuple)
        default = " ".join(map(str, flag.default)) if is_sequence else str(flag.default)
        line = f"--{flag.name.replace('_', '-')}", default, flag.help
        tables[flag.group, tuple(model_names[key])].append(line)
    sections = defaultdict(list)
    for (group, names), lines in tables.items():
        table = format_markdown_table(HEADER, lines, left_columns=range(3))
        title = f"## {group[0].upper()}{group[1:]}\n"
        sections[title].append(f"{_describe_models(names)}\n\n{table}")
    return "\n".join("\n".join([title, *parts]) for title, parts in sections.items())


def _describe_models(names: tuple[str, ...]) -> str:
    if len(names) == 1:
        return f"For `{names[0]}`."
    models = "every model" if len(names) == len(MODELS) else ", ".join(f"`{n}`" for n in names)
    return f"For {models}. The defaults are those of `{names[0]}`."
