"""The reward functions of a run with an agent, which only `episode.score` calls."""

import asyncio
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future

from jaxrl.config.functions import digest_files
from jaxrl.config.schema import RewardConfig
from jaxrl.errors import InputError
from jaxrl.rewards.built_in import is_tag
from jaxrl.rewards.pool import RewardPool
from jaxrl.rewards.table import RewardTable
from jaxrl.tokenization.tokenizer import Tokenizer
from jaxrl.types import Draw, Prompt, Sample, Score, StopReason, Submission


class OnDemandRewards:
    """A reward pool that starts when the first text is scored. Any event loop may await it.

    Until then no function is imported, so an agent that makes its own reward pays nothing.
    """

    def __init__(
        self, config: RewardConfig, open_pool: Callable[[RewardConfig], RewardPool]
    ) -> None:
        self._config = config
        self._table = RewardTable(config)
        self._open_pool = open_pool
        self._pool: Future[RewardPool] = Future()
        self._pool.set_running_or_notify_cancel()  # An episode that ends must not cancel it.
        self._lock = threading.Lock()
        self._calls = itertools.count()
        self._progress = (0, 1)
        self.was_used = False

    def set_progress(self, steps_done: int, last_step: int) -> None:
        """Set what TRL's functions see as `trainer_state` from now on."""
        self._progress = (steps_done, last_step)

    async def score(
        self,
        text: str,
        stop_reason: StopReason,
        opening: str,
        *,
        draw: Draw,
        sample_index: int,
        tokenizer: Tokenizer,
    ) -> Score:
        """The score of a text as the response to a row, with each function's part as a metric."""
        pool = await self._started_pool()
        prompt = draw.prompt
        for spec in pool.comparing(draw.source):
            raise InputError(
                f"reward.functions: {spec} compares the samples of a group, "
                "and episode.score has only one text."
            )
        pool.check_columns("the episode's row", {*prompt.columns, *prompt.row}, draw.source)
        pool.set_progress(*self._progress)
        (tokens,) = tokenizer.encode([text])
        sample = Sample(
            prompt=prompt.content,
            completion=text,
            answer=prompt.answer,
            row=prompt.row,
            tokens=tokens,
            stop_reason=stop_reason,
            sample_index=sample_index,
            step=draw.step,
            source=draw.source,
            is_eval=draw.is_eval,
        )
        (future,) = pool.submit([self._submission(sample, opening, prompt, tokenizer)])
        score = (await asyncio.wrap_future(future))[sample_index]
        parts = zip(self._table.names_of(draw.source), score.parts, strict=False)
        return score.with_metrics(
            {f"{name}/mean": part for name, part in parts if part is not None}
        )

    def digest(self) -> str | None:
        """A digest of the functions' code. None if a file is missing, which only a call minds."""
        try:
            return digest_files(self._config.all_functions)
        except (OSError, InputError):
            return None

    def close(self) -> None:
        """Close the pool now, or as soon as it has started."""

        def close_pool(started: Future[RewardPool]) -> None:
            if started.exception() is None:
                started.result().close()

        self._pool.add_done_callback(close_pool)

    def _submission(
        self, sample: Sample, opening: str, prompt: Prompt, tokenizer: Tokenizer
    ) -> Submission:
        text = sample.completion
        tagged_text = sample.completion
        for index in sorted(tokenizer.special_tokens.keys() & sample.tokens):
            token = tokenizer.special_tokens[index]
            text = text.replace(token, "")
            if not is_tag(token, self._config):
                tagged_text = tagged_text.replace(token, "")
        return Submission(
            sample=sample,
            group=next(self._calls),  # A function that takes lists gets each text on its own.
            prompt=sample.prompt,
            text=text,
            tagged_text=tagged_text,
            opening=opening,
            columns=prompt.columns,
        )

    async def _started_pool(self) -> RewardPool:
        with self._lock:
            if not self.was_used:
                self.was_used = True
                threading.Thread(target=self._start, name="reward", daemon=True).start()
        try:
            return await asyncio.wrap_future(self._pool)
        except InputError as error:  # Every episode gets this one, and would add to its traceback.
            raise InputError(str(error)) from None

    def _start(self) -> None:
        try:
            self._pool.set_result(self._open_pool(self._config))
        except Exception as error:  # raised again by whoever awaits the pool
            self._pool.set_exception(error)
