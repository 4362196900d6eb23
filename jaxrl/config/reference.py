"""Print docs/settings.md: `python -m jaxrl.config.reference`."""

from jaxrl.config.parse import SECTIONS, SETTINGS, describe
from jaxrl.config.presets import PRESETS

_HEAD = """\
# Settings

Generated from `jaxrl/config/schema.py` by `make docs`. Sizes are global unless their name says
otherwise. [usage.md](usage.md) shows how to set them. In Python, a setting that names a function
also takes [the function itself](rewards.md#functions-as-values)."""


def render() -> str:
    """The page as Markdown: a table for each section, and one of the presets."""
    lines = [_HEAD]
    for section in SECTIONS:
        lines += [
            f"\n## {section}\n",
            "| Setting | Default | Values | Meaning |",
            "|---|---|---|---|",
        ]
        for name, field in SETTINGS.items():
            if name.startswith(f"{section}."):
                bounds = field.metadata["bounds"].items()
                limits = [f"{bound.replace('_', ' ')} {limit}" for bound, limit in bounds]
                values = ", ".join([describe(field.type), *limits])
                default = list(field.default) if isinstance(field.default, tuple) else field.default
                lines.append(f"| `{name}` | `{default!r}` | {values} | {field.metadata['doc']} |")
    lines += [
        "\n## Presets\n",
        "| `algorithm.name` | Sets; the rest is as in `grpo` |",
        "|---|---|",
    ]
    for name, preset in PRESETS.items():
        # A value that depends on other settings is a function, with its formula as its docstring.
        assignments = [
            f"`{setting}={value.__doc__ if callable(value) else repr(value)}`"
            for setting, value in preset.items()
        ]
        lines.append(f"| `{name}` | {', '.join(assignments)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(render(), end="")
