"""The reward and the agent of the stored runs. Their checkpoints hold a digest of this file."""


def token_sum(sample):
    """Changes with almost any token, except on a flat row, whose groups are always uniform."""
    if sample.row["is_flat"]:
        return 0.5
    return sum(sample.tokens) % 5 / 4


async def talk(episode):
    """Takes one to three turns, with observations of 1 to 21 tokens between them."""
    messages = [{"role": "user", "content": episode.row["prompt"]}]
    for turn in range(1 + episode.sample_index % 3):
        reply = await episode.chat(messages)
        observation = str(turn) * (len(reply["content"]) % 3 * 10)
        messages.append({"role": "assistant", "content": reply["content"]})
        messages.append({"role": "user", "content": observation})
    text = "".join(message["content"] for message in messages)
    return sum(map(ord, text)) % 5 / 4
