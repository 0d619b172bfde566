"""Prints docs/options.md, from the options classes."""

from pydantic import BaseModel

from trigger_tools.commands.cli import COMMANDS
from trigger_tools.commands.flags import SHARED_GROUPS, choices, describe
from trigger_tools.options.types import typed_name


def options_page() -> str:
    parts = [
        "# Options",
        "`make docs` generates this page from the code. `--config FILE.yaml` sets any option, and flags win.",
    ]
    for name, kind in COMMANDS.items():
        groups = {title: group for title, group in SHARED_GROUPS.items() if issubclass(kind, group)}
        shared = {option: field for group in groups.values() for option, field in group.model_fields.items()}
        own = [
            option
            for option, field in kind.model_fields.items()
            if option not in shared or describe(field) != describe(shared[option])
        ]
        links = ", ".join(f"[{title}](#{title.replace(',', '').replace(' ', '-')})" for title in groups)
        parts += [
            f"## `{name}`",
            f"{kind.__doc__} It also takes the options for {links}.",
            f"```sh\ntrigger-tools {name} {kind.example}\n```".replace(" \n", "\n"),
            _table(kind, own),
        ]
    seen: set[str] = set()
    for title, group in SHARED_GROUPS.items():
        parts += [f"## {title.capitalize()}", _table(group, [name for name in group.model_fields if name not in seen])]
        seen.update(group.model_fields)
    return "\n\n".join(parts) + "\n"


def _table(kind: type[BaseModel], options: list[str]) -> str:
    lines = ["| Option | Meaning |", "|---|---|"]
    for option in options:
        field = kind.model_fields[option]
        one_of = f"; one of {', '.join(choices(field))}" if choices(field) else ""
        lines.append(f"| `{typed_name(kind, option)}` | {describe(field)}{one_of} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(options_page(), end="")
