"""The commands of compose.yaml, run as plain processes on loopback."""

import re
import subprocess
from contextlib import ExitStack

import yaml

from testing.servers import ROOT, CommandProcess, ServerProcess, find_free_port

COMPOSE_SERVICES = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]


class ComposeCluster(ExitStack):
    """The services of compose.yaml with local hosts, ports and paths, one directory each."""

    def __init__(self, directory, n_workers=2):
        super().__init__()
        self._directory = directory
        self._ports = {"8000": find_free_port(), "8786": find_free_port()}
        self.scheduler = CommandProcess(directory / "scheduler")
        self.workers = [CommandProcess(directory / f"worker-{index}") for index in range(n_workers)]
        self.api = ServerProcess(directory / "api", wait_until_ready=False)
        self._names = {self.scheduler: "scheduler", self.api: "api"}
        self._names |= dict.fromkeys(self.workers, "worker")
        for command, name in self._names.items():
            command.args = self._replace_addresses(command, COMPOSE_SERVICES[name]["command"])[1:]
            variables = {
                variable: value
                for variable, value in COMPOSE_SERVICES[name]["environment"].items()
                if "${" not in value
            }
            command.env |= zip(
                variables, self._replace_addresses(command, variables.values()), strict=True
            )

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(self.scheduler).wait_for_log_entry("listening")
            for command in (*self.workers, self.api):
                stack.enter_context(command)
            self.api.wait_for_workers(len(self.workers))
            key = self._run(self.api, ["tmdiag", "key"]).stdout.strip()
            self.api.http.headers["Authorization"] = f"Bearer {key}"
            self.push(stack.pop_all())
        return self

    def is_healthy(self, command):
        _, *check = COMPOSE_SERVICES[self._names[command]]["healthcheck"]["test"]
        return self._run(command, self._replace_addresses(command, check)).returncode == 0

    def _run(self, command, arguments):
        """Run `arguments` in the environment of `command`, as `docker compose exec` would."""
        programs = {"tmdiag": command.program, "python": command.program[:1]}
        arguments = [*programs.get(arguments[0], arguments[:1]), *arguments[1:]]
        return subprocess.run(arguments, env=command.env, capture_output=True, text=True)

    def _replace_addresses(self, command, arguments):
        """Replace container hosts, ports and paths in `arguments` with local ones."""
        text = "\n".join(arguments)
        replacements = self._ports | {
            "//scheduler": "//127.0.0.1",
            "'scheduler'": "'127.0.0.1'",
            "--host\nscheduler": "--host\n127.0.0.1",
            "/tmp/ready": command.directory / "ready",
            "/cluster/": f"{self._directory}/cluster/",
        }
        pattern = "|".join(map(re.escape, replacements))
        return re.sub(pattern, lambda match: str(replacements[match[0]]), text).split("\n")
