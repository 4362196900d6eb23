"""A taskset of the `verifiers` library: look a person's extension up with a tool, and report it.

It knows nothing of jaxrl. `verifiers_environment.py` trains on it.
"""

import random
from collections.abc import Iterator

import verifiers.v1 as vf

__all__ = ["DirectoryTaskset"]

NAMES = ("Ada", "Bela", "Chen", "Dara", "Emeka", "Farid", "Greta", "Hana", "Ivan", "Juno")


class DirectoryData(vf.TaskData):
    """One task's directory, and the name that its prompt asks for."""

    extensions: dict[str, str]
    wanted: str


class DirectoryTools(vf.Toolset[vf.ToolsetConfig]):
    """The tool, which each episode has in a server of its own."""

    TOOL_PREFIX = "directory"

    async def setup_task(self, task: DirectoryData) -> None:
        self.extensions = task.extensions

    @vf.tool
    def look_up(self, name: str) -> str:
        """Find the telephone extension of the person with this name."""
        return self.extensions.get(name, f"Unknown. Try {', '.join(self.extensions)}.")


class DirectoryTask(vf.Task[DirectoryData, vf.State, vf.TaskConfig]):
    """The tools and the rewards of a task."""

    @classmethod
    def toolsets(cls, config: vf.TaskConfig) -> list[vf.Toolset]:
        return [DirectoryTools(vf.ToolsetConfig())]

    @vf.reward(weight=1.0)
    async def exact(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == self.data.extensions[self.data.wanted])

    @vf.reward(weight=0.2)
    async def digits(self, trace: vf.Trace) -> float:
        """The share of the reply that is digits."""
        return sum(map(str.isdigit, trace.last_reply)) / max(1, len(trace.last_reply))

    @vf.metric
    async def calls(self, trace: vf.Trace) -> float:
        return len(trace.tool_messages)


class DirectoryTaskset(vf.Taskset[DirectoryTask, vf.TasksetConfig]):
    """Random directories of three people."""

    INFINITE = True

    def load(self) -> Iterator[DirectoryTask]:
        generator = random.Random(0)
        while True:
            names = generator.sample(NAMES, 3)
            wanted = generator.choice(names)
            data = DirectoryData(
                prompt=f"What is {wanted}'s extension? Answer with the number alone.",
                extensions={name: str(generator.randrange(100, 1000)) for name in names},
                wanted=wanted,
            )
            yield DirectoryTask(data, self.config.task)


if __name__ == "__main__":  # verifiers runs this module to serve the tools.
    DirectoryTools.run()
