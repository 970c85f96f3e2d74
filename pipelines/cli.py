"""`latentcbf <command> [key=value ...]`. Torch is imported only when a command needs it."""

import argparse
import errno
import io
import sys
from pathlib import Path

from pipelines.commands import COMMANDS, execute_command
from pipelines.errors import UsageError

COMMON_KEYS = """common keys:
  task=bag|clutter|topple|heat|dubins|FILE.yaml  size=cpu|tiny|paper  world_model=rssm|dino
  run_dir=runs/<task>  seed=0  evaluate.episodes=300  evaluate.seed=0  logger=local|wandb
  policy=DIRECTORY|FILE.py|pretrained:bag  filter=MODE|DIRECTORY|pretrained:bag

A run directory remembers its overrides; ~key removes one."""
REMEDY_BY_ERRNO = {
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT], "; free disk space, and the same command resumes"),
    **dict.fromkeys([errno.EROFS, errno.EACCES], "; check the permissions, or give a writable run_dir"),
}


def main(argv: list[str] | None = None) -> int:
    """Run the command in `argv`, and return the exit status."""
    commands = "\n".join(f"  {name:<19}{command.description}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "latentcbf",
        usage="latentcbf <command> [key=value ...]",
        description=f"A safety filter learned from camera rollouts and failure labels.\n\ncommands:\n{commands}",
        epilog=COMMON_KEYS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help()
        return 0
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # on Windows a redirected stream has the locale's encoding
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.path.append(str(Path.cwd()))  # for the user's own policies and simulators
    try:
        execute_command(arguments.command, arguments.overrides)
    except (UsageError, OSError) as error:
        print(f"latentcbf: {error}{REMEDY_BY_ERRNO.get(getattr(error, 'errno', 0), '')}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nlatentcbf: interrupted; the same command resumes", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
