"""The `customs` command. A command's module is imported only when it runs, so `--help` is quick."""

import gc
import importlib
import itertools
import os
import signal
import sys
import threading
from keyword import iskeyword

import click

from schemas.errors import ConfigError, CustomsError

# Set for a child process that must not outlive its parent.
SUPERVISED = "CUSTOMS_SUPERVISED"

# Each is defined under its own name, in the module of that name unless MODULES gives another.
COMMANDS = {
    "demo": "See Customs at work, with no configuration",
    "init": "Write a configuration from a server's catalogue",
    "add": "Add a server to the configuration",
    "import": "Add every server in a client's mcp.json",
    "client": "Print the settings for an MCP client",
    "up": "Run the gateway, the processors and the console",
    "gateway": "Run the gateway alone",
    "processors": "Run the processors alone",
    "console": "Run the console alone",
    "kafka": "Run a one-node Apache Kafka on loopback",
    "check": "Validate the configuration",
    "doctor": "Probe issuers, upstreams and storage",
    "token": "Mint a development token, or explain one",
    "policy": "Explain, test, replay and draft policy",
    "tools": "Review tool definitions",
    "agents": "Suspend and resume agents",
    "approvals": "Decide the calls that wait for a person",
    "connections": "List and revoke people's accounts at servers",
    "people": "Suspend and resume people",
    "scan": "Classify standard input",
    "audit": "Read, verify, export and erase the record",
    "alerts": "Read alerts",
    "resend": "Send a sink its alerts or rows again",
    "sql": "Run a read-only query",
    "launch": "Start a stdio server under the launch policy",
    "keys": "Make, rotate or replace keys, and print the public ones",
}
MODULES = {
    **dict.fromkeys(("init", "add", "import"), "onboarding"),
    **dict.fromkeys(("up", "gateway", "console"), "serve"),
    **dict.fromkeys(("tools", "agents", "people"), "review"),
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        gc.disable()  # importing makes many objects, and nearly all of them stay
        module = importlib.import_module(f"console.cli.{MODULES.get(cmd_name, cmd_name)}")
        gc.freeze()
        gc.enable()
        command: click.Command = getattr(module, f"{cmd_name}_" if iskeyword(cmd_name) else cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="mcp-customs")
def customs() -> None:
    """The inspection layer between AI agents and their MCP servers.

    \b
    Examples:
      customs demo
      customs import mcp.json && customs up
    """


def follow_parent() -> None:
    """Reloads for each byte that the parent writes to our standard input, and stops when it closes that."""
    while os.read(0, 1):
        os.kill(os.getpid(), signal.SIGHUP)
    os.kill(os.getpid(), signal.SIGTERM)


def main() -> None:
    if os.environ.pop(SUPERVISED, None):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the command is ready to reload
        threading.Thread(target=follow_parent, daemon=True).start()
    try:
        # What follows `--` is another program's.
        ours = " ".join(itertools.takewhile(lambda word: word != "--", sys.argv[1:]))
        if ours.encode(errors="replace").decode() != ours:
            raise ConfigError("an argument is not UTF-8")
        customs(prog_name="customs")
    except CustomsError as error:
        from console.output import printable

        for line in str(error).splitlines():
            click.echo(f"customs: {printable(line)}", err=True)
        sys.exit(error.exit_code)
