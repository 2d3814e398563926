"""Steers one choice of an engine by PyTorch. hook.c lists the events.

With `cudnn.benchmark` on, PyTorch takes two lists of engines for a graph, builds them all, drops
those that its errata name or that have no room, times the first few, closes the graph, and runs the
fastest that works. With it off, it runs the first engine that works: from a list of one, then on a
new graph from the whole list, then on a third from the fallback list.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from convcache._run.claims import Claim
from convcache._run.cudnn.graphs import NONDETERMINISTIC, TENSOR_CORE, Settings
from convcache._run.cudnn.slots import Engine, Slot, ranked_engines
from convcache._run.ledger import Outcome
from convcache._run.preload.channel import Event
from convcache.v1 import cache_pb2 as pb

log = logging.getLogger("convcache")

_ALLOCATION_FAILED = 4003, 4004
# How many engines the hook can put in front of cuDNN's list, and behind it.
_MAX_IN_FRONT, _MAX_BEHIND = 10, 64
# Times for PyTorch, in milliseconds, that put a plan before or after all that were measured.
_FIRST, _LAST = -1, 10**6

_Reply = list[int]


class Search:
    """Replies to each event of one choice. A reply of None leaves the rest to PyTorch."""

    def __init__(self, claim: Claim, settings: Settings, blocks: Sequence[pb.Selector]) -> None:
        self.claim, self.settings, self._blocks = claim, settings, blocks
        self.outcome: Outcome | None = None
        self.ran: pb.Candidate | None = None
        """The engine that the job runs, once that is known."""
        self._is_searching = False
        guessed = ranked_engines(claim.guess())
        self._is_guessing = bool(guessed)
        # On a miss it waits before PyTorch builds any plan, since some take a second to compile.
        if settings.benchmark and not (guessed or claim.look_up().HasField("answer")):
            self._is_searching = claim.take_turn() and not claim.look_up().HasField("answer")
            if not self._is_searching:
                claim.close()
        self._ranked = guessed or ranked_engines(claim.entry.candidates)
        # A guess may not apply, and the next need not be in cuDNN's own list.
        self._front = list(self._ranked)[
            : 1 if settings.benchmark and not guessed else _MAX_IN_FRONT
        ]
        self._unusable: dict[Engine, int] = {}
        self._slots: list[Slot] = []
        self._earlier: list[Slot] = []  # Those of earlier graphs.
        self._held: list[Slot] = []  # Those that PyTorch may time.
        self._passed_filters: list[Slot] = []
        self._limit: int | None = None
        self._is_timing = self._has_gpu_faulted = False

    @property
    def would_search(self) -> bool:
        """Whether PyTorch has set out to time plans. Some operators ignore `cudnn.benchmark`."""
        return bool(self._held)

    def reply_to(self, event: Event) -> _Reply | None:
        slot = self._slots[event["slot"]] if "slot" in event else None
        match event["event"], slot:
            case "graph", _:
                return self._offer_in_front()
            case "unusable", _:
                self._unusable[self._front[event["offer"]]] = event["status"]
            case "list", _:
                return self._refuse_blocked(event["configs"], bool(event["fallback"]))
            case "built", Slot():
                slot.build_status, slot.workspace = event["status"], event["workspace"]
            case "plans", _:
                return self._order_or_search(event["held"], event.get("passed_filters"))
            case "ran", Slot():
                slot.run_status = event["status"]
                self._has_gpu_faulted |= bool(event["faulted"])
                if not (slot.run_status or self._is_timing):
                    self._conclude(slot)
                    return None
            case "timed", Slot():
                slot.seconds = event["ns"] / 1e9
                return self._finish_search(slot) if self._is_timed_last(slot) else _reply()
            case "closed", _:
                self._is_timing = False
                return self._finish_search(None)
        return _reply()

    def _offer_in_front(self) -> _Reply:
        """Even on a miss it stays to the end, so that a later block can name the job."""
        self._earlier, self._slots = self._earlier + self._slots, []
        return [bool(self._blocks), *_engines(self._front)]

    def _refuse_blocked(self, configs: Sequence[Event], is_fallback: bool) -> _Reply:
        """Refuses blocked engines where cuDNN put them, and offers them again behind all others."""
        slots, blocks = self._slots, self._blocks
        listed = [Slot.of(at, each, blocks) for at, each in enumerate(configs, len(slots))]
        slots += listed
        blocked = {s.engine: s for s in self._earlier + slots if is_fallback and s.is_blocked}
        behind = list(blocked.values())[:_MAX_BEHIND]
        slots += [replace(each, index=at) for at, each in enumerate(behind, len(slots))]
        refused = [each for each in listed if each.is_blocked]
        return _reply(refused) + _engines([each.engine for each in behind])

    def _order_or_search(self, held: Sequence[int], passed: Sequence[int] | None) -> _Reply:
        """Gives PyTorch's plans times in the cache's order, or else lets it measure them."""
        slots, claim, self._is_timing = self._slots, self.claim, True
        self._held = [slots[at] for at in held]
        built = [each for each in slots if each.build_status == 0]
        self._passed_filters = built if passed is None else [slots[at] for at in passed]
        self._limit = self._workspace_limit()
        if self._is_guessing and not self._served_slots():
            self._is_guessing, self._ranked = False, ranked_engines(claim.entry.candidates)
        if self.settings.benchmark and not (self._is_searching or self._is_guessing):
            if claim.look_up(self._limit).wants_tuning:
                self._is_searching = claim.take_turn(self._limit)
                self._ranked = ranked_engines(claim.entry.candidates)
            self._is_searching |= not self._served_slots()
        if self._is_searching or not (served := self._served_slots()):
            # The engine that we put in front is in cuDNN's list too, and needs only one time.
            first, *others = self._held
            twins = [each for each in others if self._front and each.engine == first.engine]
            self._held = [each for each in self._held if each not in twins]
            return _reply(last_resorts=twins)

        # PyTorch keeps only so many plans, and one of those may be the first that it tries.
        room = int(min(self.settings.limit, len(slots)))
        room = room if self._held[0] is served[0] else max(room - 1, 1)
        others = [s for s in self._held if s.engine not in self._ranked and not s.is_blocked]
        placed = [*served, *others][:room]
        rest = [each for each in self._held if each not in placed]
        times = {slot: place for place, slot in enumerate([*placed, *rest], 1)}
        return _reply(last_resorts=rest, times=times)

    def _served_slots(self) -> list[Slot]:
        """Returns the plans that PyTorch holds and the cache may serve, best first."""
        held = {each.engine: each for each in reversed(self._held)}
        return [held[engine] for engine in self._ranked if engine in held]

    def _workspace_limit(self) -> int | None:
        """Returns the largest workspace that has room, if a plan that would be timed has none."""
        held, limit = self._held, self.settings.limit
        end = held[int(limit) - 1].index if len(held) >= limit else len(self._slots)
        largest = max(each.workspace for each in held)
        reached = (s for s in self._passed_filters if s.index < end and not s.is_blocked)
        return largest if any(each.workspace > largest for each in reached) else None

    def _is_timed_last(self, slot: Slot) -> bool:
        timed = [each for each in self._held if each.run_status == 0]
        later = (each for each in self._held if each.index > slot.index and not each.is_blocked)
        return len(timed) >= self.settings.limit or not any(later)

    def _finish_search(self, last: Slot | None) -> _Reply:
        """Records the times, and has PyTorch run the fleet's answer, which may not be its fastest.

        PyTorch has yet to hear the time of the `last` plan. That plan goes first if it is the
        answer, and otherwise behind it, so that the answer is never the only plan left.
        """
        timed = sorted((s for s in self._held if s.seconds), key=lambda each: each.seconds)
        if self.outcome or not timed:
            return _reply()
        self.outcome = Outcome.SEARCH
        if self.settings.benchmark and self._is_trustworthy():
            fastest = {each.engine: each for each in reversed(timed)}
            runs = [each.measurement() for each in timed if fastest[each.engine] is each]
            self.claim.record([*self._setbacks(fastest), *runs], self._limit)
        self.claim.close()

        ranked = ranked_engines(self.claim.entry.candidates)
        answer = next((s for engine in ranked for s in timed if s.engine == engine), timed[0])
        if answer is timed[0]:
            return _reply()
        if answer is last:
            return _reply(times={answer: _FIRST})
        faster = [each for each in timed[: timed.index(answer)] if each is not last]
        return _reply(faster, times={last: _LAST} if last else {})

    def _conclude(self, chosen: Slot) -> None:
        """Tells the cache and the user what happened, now that an engine has run for real."""
        if chosen.is_blocked:
            log.warning(
                "only blocked engines work for %s, so the job runs %s",
                self.claim.problem,
                chosen.engine,
            )
        known = (
            None
            if self._is_guessing
            else ranked_engines(self.claim.entry.candidates).get(chosen.engine)
        )
        self.ran = known or pb.Candidate(algorithm=chosen.engine.algorithm, seconds=chosen.seconds)
        if self.outcome:
            return
        if self._is_guessing:  # A guess that fails says nothing about an entry.
            self.outcome = Outcome.GUESS if chosen.engine in self._ranked else Outcome.MISS
            return
        served = next(iter(self._ranked), None)
        self.outcome = Outcome.HIT if chosen.engine == served else Outcome.FALLBACK
        if served is None:
            self.outcome = Outcome.MISS
        elif failures := self._setbacks({chosen.engine: chosen}):
            self.claim.report(failures)

    def _setbacks(self, worked: dict[Engine, Slot]) -> list[pb.Measurement]:
        """Warns if the served engine did not run. Returns the failures ahead of what did."""
        failures = []
        for place, (engine, candidate) in enumerate(self._ranked.items()):
            if engine in worked:
                break
            why, is_its_fault = self._why_lost(engine, max(s.workspace for s in worked.values()))
            if not place:
                log.warning(
                    "engine %s %s, so the job runs another for %s", engine, why, self.claim.problem
                )
            if is_its_fault:
                name, algorithm = candidate.name, candidate.algorithm
                failures.append(
                    pb.Measurement(name=name, algorithm=algorithm, outcome=pb.OUTCOME_FAILED)
                )
        return failures

    def _why_lost(self, engine: Engine, room: int) -> tuple[str, bool]:
        """Says why an engine did not run, and whether every job with this key would find that."""
        slots = [each for each in self._earlier + self._slots if each.engine == engine]
        statuses = [self._unusable.get(engine), *(s.build_status or s.run_status for s in slots)]
        if any(status in _ALLOCATION_FAILED for status in statuses):
            return "ran out of memory", False
        if any(each.run_status for each in slots):
            return "failed to run", True
        if any(statuses):
            return "does not build", True
        is_built = any(each.build_status == 0 for each in slots)
        if is_built and self._held and not any(each in self._passed_filters for each in slots):
            return "is ruled out by PyTorch's errata", True
        if is_built and any(each.workspace > room for each in slots):
            return "has no room for its workspace", False
        # An operator may filter by settings of its own, which are not those in the key.
        return "is filtered out by PyTorch", any(s.notes & self.settings.unwanted for s in slots)

    def _is_trustworthy(self) -> bool:
        """Returns whether the search ran to its end, and under the settings in the key."""
        if self._has_gpu_faulted:
            return False
        # Operators such as `torch.cudnn_convolution` take settings of their own, as arguments.
        unwanted, offered = self.settings.unwanted, [s for s in self._slots if not s.is_blocked]
        tried = (s for s in offered if s.build_status is not None or s in self._passed_filters)
        allowed = (each for each in offered if not each.notes & unwanted)
        tried_notes, allowed_notes = (
            {n for s in some for n in s.notes} for some in (tried, allowed)
        )
        return not (tried_notes ^ allowed_notes) & {TENSOR_CORE, NONDETERMINISTIC}


def _reply(
    refused: Sequence[Slot] = (),
    last_resorts: Sequence[Slot] = (),
    times: dict[Slot, int] | None = None,
) -> _Reply:
    """Encodes the plans that must not run, those that run only if no other has, and given times."""
    given = [(slot.index, ms) for slot, ms in (times or {}).items()]
    indexes = ([len(some), *(each.index for each in some)] for some in (refused, last_resorts))
    return [*chain(*indexes), len(given), *chain(*given)]


def _engines(engines: Sequence[Engine]) -> _Reply:
    return [len(engines), *chain(*((e.number, len(e.knobs), *chain(*e.knobs)) for e in engines))]
