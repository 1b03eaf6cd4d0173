"""The usual loop: collect, observe and learn in turn, in one process or in step with other ranks."""

from __future__ import annotations

import numpy as np

from minitensor import state
from minitensor.envs.evaluation import warn_if_overdue
from minitensor.envs.make import AnyEnv
from minitensor.envs.outcome import Tally
from minitensor.rl.agents.agent import Agent
from minitensor.rl.feed import Feed
from minitensor.rl.loop import Loop, named_or_none
from minitensor.rl.no_feed import NoFeed
from minitensor.rl.parallel import resharding
from minitensor.rl.recorded_feed import RecordedFeed
from minitensor.rl.schedule import LoopSettings, Schedule
from minitensor.runs.metrics import Metrics

_MOST_TURNS = 64  # of all the copies, before the ranks ask each other whether to stop


class LockstepLoop(Loop):
    """It goes on from a checkpoint with the same bits. The feed may step the evaluation's `env` too."""

    def __init__(
        self,
        env: AnyEnv,
        agent: Agent,
        settings: LoopSettings,
        schedule: Schedule,
        feed: Feed | RecordedFeed | NoFeed,
    ) -> None:
        super().__init__(env, agent, settings, agent._shard.ranks)
        self._schedule, self._feed, self._shard = schedule, feed, agent._shard
        self._has_warned = False  # of an evaluation that waits
        if not self._shard.is_whole:  # each rank drew weights of its own
            self._adopt(self.ranks.scatter([state.prefixed("agent", agent.state_dict())] * self.ranks.size))

    def _adopt(self, arrays: state.StateDict) -> None:
        """Take the agent's state, but keep this rank's random streams."""
        own = state.prefixed("agent", self.agent.state_dict())
        self.agent.load_state_dict(state.under("agent", arrays | {n: own[n] for n in resharding.STREAMS}))

    def _lap(self, activity: str) -> None:
        self._clock.lap(activity)
        if self.ranks.seconds:
            self._clock.take_from(activity, {"communication": self.ranks.seconds})
            self.ranks.seconds = 0

    def _stretch(self) -> int:
        """How many steps there are until something else must happen."""
        if self._feed.stops_for_episodes and self._evaluation_is_due():
            return 1
        step, schedule = self.step, self._schedule
        lengths = [schedule.every - (step - self.first_step) % schedule.every, self.settings.steps - step]
        lengths += [
            every - step % every
            for every in (self._log_every, self._eval_every, self.checkpoint_every)
            if every
        ]
        lengths += [schedule.random_steps - step] if schedule.random_steps > step else []
        return min(lengths) if self._shard.is_whole else min(*lengths, _MOST_TURNS * self._shard.envs)

    def _take(self, most: int) -> int:
        feed = self._feed
        self.is_collecting = True
        steps = feed.take(most)
        self.is_collecting = False
        self._lap("waiting")  # for workers, and for whatever the caller did: files, the display, a callback
        self._clock.take_from(None if feed.in_background else "waiting", feed.seconds)
        self.agent._observe_steps(steps)
        return len(steps.rows)

    def _advance(self) -> None:
        stretch, shard, done = self._stretch(), self._shard, self.step - self.first_step
        if shard.is_whole:  # it may take fewer, so that Ctrl-C is heard
            self.step += self._take(stretch)
        else:
            left = shard.steps_by(done + stretch) - shard.steps_by(done)
            while left:
                left -= self._take(left)
                self._lap("learning")
            self.step = self.agent.steps = self.step + stretch
        self._doing = self.step
        if (
            self.step - self.first_step
        ) % self._schedule.every == 0 and self.step >= self._schedule.random_steps:
            if not self.agent._backend.is_host:
                self._lap("learning")
                self.agent._backend.synchronize()  # a GPU may still be busy with the round before
                self._lap("waiting")
            self._losses.update(self._schedule.learn(self.step))
        self._lap("learning")

    def _pause(self, must: bool) -> bool:
        if can := must or self._feed.can_pause():
            self._feed.pause()
        elif isinstance(self._feed, Feed) and not self._has_warned:
            self._has_warned = warn_if_overdue(self.env, self._eval_every, self._feed.longest_episode())
        return can

    def _episodes(self) -> int:
        return int(self.ranks.total([self._feed.episodes])[0])

    def _recent(self) -> tuple[Tally, Metrics, dict[str, float]]:
        total, seconds = self.ranks.total, self._clock.seconds
        losses = total([loss and loss * self._shard.weight for loss in self._losses.values()])
        spent = zip(seconds, total([value / self.ranks.size for value in seconds.values()]), strict=True)
        return Tally(*total(self._feed.recent())), named_or_none(self._losses, losses), dict(spent)

    def checkpoint(self) -> state.StateDict:
        feed = self._feed.checkpoint()  # first, since the round that it waits for moves the agent's stream
        own = self._counters(self.ranks.size, self._shard.envs) | {"loop.origin": np.array(self.first_step)}
        own |= state.prefixed("feed", feed) | self.agent._checkpoint()
        if self.ranks.rank:
            own = {name: array for name, array in own.items() if not resharding.is_common(name)}
        return resharding.joined(self.ranks.gather(own))

    def restore(self, arrays: state.StateDict) -> None:
        replay = getattr(self.agent, "replay", None)
        own = self.ranks.scatter([] if self.ranks.rank else resharding.parts(arrays, self._shard, replay))
        if feed := state.under("feed", own):
            self.agent._restore(own)
            self._feed.restore(feed)
            self.first_step = int(own["loop.origin"])
        else:  # other ranks or copies than before: episodes in progress end here, as does a rollout
            self._adopt(own)
            self.first_step = int(own["loop.step"])
            self._feed.skip_episodes(self.first_step)
            if steps := resharding.steps_in(own):
                self.agent._inherit(steps)
        self._restore_counters(own)
