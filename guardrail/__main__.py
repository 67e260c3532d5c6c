"""The `guardrail` command, also run as `python -m guardrail`."""

import sys
from importlib.util import find_spec

_CLI_EXTRA = ("click", "aiohttp", "rich", "starlette", "uvicorn")


def main() -> None:
    if missing := [name for name in _CLI_EXTRA if not find_spec(name)]:
        sys.exit(f"guardrail: the command needs the cli extra: pip install {' '.join(missing)}")
    from guardrail.cli.main import command

    command(prog_name="guardrail")


if __name__ == "__main__":
    main()
