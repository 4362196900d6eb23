"""Send the reward functions that were given from Python to the worker processes.

cloudpickle copies a function of a script or a notebook, with the globals that it uses, so a worker
never runs the script. A function of a module goes by its name, and the worker imports it.
"""

import io
import pickle
from collections.abc import Mapping, Sequence

from jaxrl.config.callables import GivenFunction, was_given
from jaxrl.config.functions import find_function
from jaxrl.errors import InputError
from jaxrl.rewards.table import setting_of

_ADVICE = (
    "Make clients, locks and open files inside the function, or put it in a file and name it as "
    "file.py:function."
)


def pickle_functions(
    specs: Sequence[str], by_source: Mapping[str, Sequence[str]] | None = None
) -> bytes:
    """The given functions among `specs`, pickled in order. Globals that they share stay shared."""
    given = [spec for spec in specs if was_given(spec)]
    if not given:
        return b""
    import cloudpickle  # type: ignore[import-untyped]

    stream = io.BytesIO()
    pickler = cloudpickle.Pickler(stream)
    for spec in given:
        setting = setting_of(spec, by_source)
        function = find_function(setting, spec)
        try:
            pickler.dump(function)
        except Exception as error:  # pickling runs the user's own code
            raise InputError(
                f"{setting}: {spec} cannot be pickled for the reward processes: "
                f"{type(error).__name__}: {error}. {_ADVICE}"
            ) from error
    return stream.getvalue()


def unpickle_functions(specs: Sequence[str], pickled: bytes) -> list[str]:
    """`specs` as a worker receives them, with each given function put back into its text."""
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    restored = []
    for spec in specs:
        try:
            restored.append(GivenFunction(unpickler.load()) if was_given(spec) else spec)
        except (Exception, SystemExit) as error:  # unpickling imports the user's own modules
            raise InputError(
                f"reward.functions: a reward process cannot load {spec}: "
                f"{type(error).__name__}: {error}. {_ADVICE}"
            ) from error
    return restored
