"""Read the file that `model.chat_template` names."""

import io

from jaxrl.errors import InputError
from jaxrl.storage.failures import explaining
from jaxrl.storage.paths import locate
from jaxrl.tokenization.chat import variables_of
from jaxrl.tokenization.limits import parsed


def read_template(path: str) -> str:
    """A chat template's source, without a byte order mark and with Unix line ends."""
    if "{{" in path or "{%" in path:
        raise InputError("model.chat_template must be the path of a file, not the template itself.")
    where = f"model.chat_template: {path}"
    with explaining(f"model.chat_template: cannot read {path}"):
        content = locate(path).read_bytes()
    try:
        source = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"{where} is not UTF-8 text; save it as that.") from error
    if not source.strip():
        raise InputError(f"{where} is empty.")
    if parsed(source) is not source:
        raise InputError(f"{where} is JSON; give a file that holds only the Jinja template.")
    if "messages" not in variables_of(source, where):
        raise InputError(f"{where} is no chat template, as it never reads `messages`.")
    return source
