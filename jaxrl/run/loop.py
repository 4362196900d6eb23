"""The training loop. Every algorithm and every mode goes through it, on every host.

A step samples one batch and trains on it. The collector draws the batch's prompts from the data,
and the rollout samples a group of responses to each and scores them with the reward functions.
"""

from jaxrl.algorithms.base import Algorithm
from jaxrl.rollout.base import Rollout
from jaxrl.rollout.collector import Collector
from jaxrl.run.evaluate import Evaluation
from jaxrl.run.monitor import Monitor
from jaxrl.run.saving import Checkpointer
from jaxrl.trainer.trainer import Trainer


def run_steps(
    *,
    step: int,
    trainer: Trainer,
    rollout: Rollout,
    collector: Collector,
    algorithm: Algorithm,
    monitor: Monitor,
    evaluation: Evaluation,
    checkpointer: Checkpointer,
) -> int:
    """Train from `step` until the limit on steps or epochs, and return the last step."""
    while True:
        monitor.tell_rewards_of_progress(step)
        if step >= collector.last_step(step):
            return step
        evaluation.run_if_due(step)
        if evaluation.is_best(step):
            checkpointer.save(even_at_start=True)
        checkpointer.save_if_due()

        with monitor.profile(step + 1):
            with monitor.phase("sampling"):
                rollout.set_params(trainer.params, trainer.version)  # It hands them to the sampler.
                batch = collector.collect(rollout, trainer.version, step + 1)
                token_counts = rollout.release()  # The KV cache's memory goes to the update.
            # The accepted groups are trained on: by default, all whose rewards did not fail.
            monitor.check_batch(step + 1, batch)
            if not batch.accepted:  # The data ended on groups that were all rejected.
                return step

            # Turn the rewards into advantages, and move the parameters along the gradient.
            with monitor.phase("updating"):
                groups, metrics = algorithm.update(trainer, batch.accepted)
            step += 1
            checkpointer.mark_step_end(step)
            monitor.log_step(step, groups, batch.rejected, metrics, token_counts)
