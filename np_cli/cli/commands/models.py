"""np models"""

from np_cli.cli.registrations import registration_commands

app = registration_commands("model", "model")
