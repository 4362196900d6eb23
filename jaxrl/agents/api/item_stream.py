"""The events with which the Responses API streams its output items."""

from jaxrl.agents.api.fields import Json

_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "message": "response.output_text",
    "function_call": "response.function_call_arguments",
}


class ItemStream:
    """Turns a list of items that grows into the events that say what is new.

    Only the last item of the list may still grow, and only at the end of its text.
    """

    def __init__(self) -> None:
        self._opened = 0
        self._closed = 0
        self._characters_sent = 0
        """Of the item that is open."""

    def events(self, items: list[Json], *, are_final: bool) -> list[Json]:
        events = []
        for index in range(self._closed, len(items)):
            item = items[index]
            own = []
            if index == self._opened:
                own += _opening(item)
                self._opened += 1
                self._characters_sent = 0
            new_text = _text(item)[self._characters_sent :]
            if new_text:
                own.append(_text_event(item, "delta") | {"delta": new_text})
                self._characters_sent += len(new_text)
            if are_final or index < len(items) - 1:
                own += _closing(item)
                self._closed += 1
            events += [event | {"output_index": index} for event in own]
        return events


def _text(item: Json) -> str:
    return item["content"][0]["text"] if "content" in item else item["arguments"]


def _opening(item: Json) -> list[Json]:
    added = {"type": "response.output_item.added"}
    if item["type"] == "function_call":
        return [added | {"item": item | {"arguments": "", "status": "in_progress"}}]
    empty = item | {"content": [], "status": "in_progress"}
    empty.pop("encrypted_content", None)
    part = item["content"][0] | {"text": ""}
    if "logprobs" in part:
        part["logprobs"] = []
    return [added | {"item": empty}, _part_event(item, "added", part)]


def _closing(item: Json) -> list[Json]:
    text_done = _text_event(item, "done")
    item_done = {"type": "response.output_item.done", "item": item}
    if item["type"] == "function_call":
        return [text_done | {"name": item["name"], "arguments": item["arguments"]}, item_done]
    (part,) = item["content"]
    text_done |= {key: part[key] for key in ("text", "logprobs") if key in part}
    return [text_done, _part_event(item, "done", part), item_done]


def _text_event(item: Json, stage: str) -> Json:
    event = {"type": f"{_TEXT_EVENTS[item['type']]}.{stage}", "item_id": item["id"]}
    if "content" in item:
        event["content_index"] = 0
    if item["type"] == "message":
        event["logprobs"] = []
    return event


def _part_event(item: Json, stage: str, part: Json) -> Json:
    kind = f"response.content_part.{stage}"
    return {"type": kind, "item_id": item["id"], "content_index": 0, "part": part}
