"""What the settings put around a row's prompt before the chat template sees it."""

from jaxrl.config.schema import PROMPT_FIELD, DataConfig
from jaxrl.errors import InputError
from jaxrl.tokenization.messages import meaning
from jaxrl.types import Messages


def frame(
    prompt: str | Messages, config: DataConfig, has_template: bool, own_system: str | None = None
) -> str | Messages:
    """The prompt with `data.prompt_template`, and with `own_system` or `data.system_prompt`."""
    if config.prompt_template:
        prompt = _fill(config.prompt_template, prompt)
    system = own_system or config.system_prompt
    if not system:
        return prompt
    if isinstance(prompt, str):
        if not has_template:
            return f"{system}\n\n{prompt}"
        prompt = [{"role": "user", "content": prompt}]
    if has_system_message(prompt):
        return prompt
    return [{"role": "system", "content": system}, *prompt]


def has_system_message(messages: Messages) -> bool:
    return any(meaning(message["role"]) == "system" for message in messages)


def _fill(template: str, prompt: str | Messages) -> str | Messages:
    """Put the template around the text, or around the last message of the user's."""
    if isinstance(prompt, str):
        return template.replace(PROMPT_FIELD, prompt)
    for index, message in reversed(list(enumerate(prompt))):
        if message["role"] == "user" and isinstance(message.get("content"), str):
            filled = {**message, "content": _fill(template, message["content"])}
            return [*prompt[:index], filled, *prompt[index + 1 :]]
    raise InputError("the prompt has no user's message for data.prompt_template")
