"""unijob's promises. Each function takes a story and its history, and yields a sentence for each breach."""

import math
from collections import defaultdict
from fnmatch import fnmatchcase
from itertools import combinations, pairwise

from simulation.stories import ATTEMPTS, LATER, RETRY_WAIT

HEARD_WITHIN = 2.0
"""The docs give a cancel or a pause so long to take hold."""
_MOMENT = 0.25  # for the few requests between a decision and what follows from it
_LONGEST_IDLE = 10  # more than a rate's interval and a rolling deploy take together
_ROUNDING = 0.002
_FORGOTTEN = 3600  # after a fault, a job that is gone may count as waiting for so long


def every_accepted_job_ends(story, history):
    for life in history.lives.values():
        if _is_owed(life, history) and not _has_ended(life, history):
            yield f"{life} was accepted, and never ended."
    for flow in story.flows:
        alert = history.lives[flow.alert.label]
        if history.flow_answers.get(flow.label) == "accepted" and _has_failed(flow, history) and not alert.runs:
            yield f"{flow.label} has failed, and its on_failure never ran."


def none_waits_without_cause(story, history):
    """Without faults, the workers are never idle for long while a job is due on a queue that is not paused."""
    if history.faults:
        return
    busy = [(run.began, run.ended) for life in history.lives.values() for run in life.runs] + history.downtimes
    for life in history.lives.values():
        if not life.runs:
            continue
        starts_its_flow = life.flow and life.call in life.flow.stages[0]
        idle_since = (life.called if starts_its_flow else life.sent) + (life.call.wait or 0) + (life.job.debounce or 0)
        for began, ended in sorted([*busy, *_pauses_of(life.job.queue, history)]):
            if idle_since + _LONGEST_IDLE < began <= life.runs[0].began:
                yield f"{life} was due, and nothing ran from {idle_since:.3f} to {began:.3f}."
            idle_since = max(idle_since, ended)


def none_is_given_up_without_cause(story, history):
    for life in history.lives.values():
        for at, error in life.parkings:
            failures = [run for run in life.runs if run.ended <= at and run.how in ("failed", "cut off")]
            if error in ("ValueError", "JobTimeout"):
                justified = len(failures) >= (ATTEMPTS if life.job.retries else 1)
            else:
                justified = error == "JobCrashed" and len(life.cut_offs) >= 5
            if not justified:
                yield f"{life} was parked at {at:.3f} with {error}."
        for run in life.runs:
            if run.how == "cancelled" and not _cancels(life, history):
                yield f"{life} was stopped at {run.ended:.3f}, though nobody had cancelled it."


def none_starts_early(story, history):
    for life in history.lives.values():
        if not life.runs:
            continue
        wait = max(life.call.wait or 0, 0 if life.job.max_wait else life.job.debounce or 0)
        turn = max([life.called, *(it.succeeded for it in _before(life, history) if it.succeeded < math.inf)])
        if life.flow and _before(life, history, tolerated=True):
            turn = life.called  # a tolerated member may have ended before it succeeded in a retry
        if life.runs[0].began < turn + wait - _ROUNDING:
            yield f"{life} started at {life.runs[0].began:.3f}, and was due at {turn + wait:.3f}."
        for last, run in pairwise(life.runs):
            wait = {"failed": RETRY_WAIT, "postponed": LATER}.get(last.how, 0)
            if run.began < last.ended + wait - _ROUNDING and not (life.cut_offs or life.revivals):
                yield f"{life} {last.how} at {last.ended:.3f}, and did not wait {wait} s."


def none_starts_after_its_cancel(story, history):
    for life in history.lives.values():
        for order in _cancels(life, history, surely=True):
            for run in life.runs:
                if _has_heard(order, run.began, history, run.process):
                    yield f"{life} started at {run.began:.3f}, and was cancelled at {order.done:.3f}."
                elif run.ended < math.inf and _has_heard(order, run.ended - 1, history, run.process):
                    yield f"{life} ran until {run.ended:.3f}, and was cancelled at {order.done:.3f}."


def none_starts_on_a_paused_queue(story, history):
    for life in history.lives.values():
        for run in life.runs:
            orders = [it for it in history.orders if it.given <= run.began and fnmatchcase(run.queue, it.target)]
            last_resume = max((order.over for order in orders if order.verb == "resume"), default=-1)
            for order in (it for it in orders if it.verb == "pause" and it.given > last_resume):
                if _has_heard(order, run.began, history, run.process):
                    yield f"{life} started at {run.began:.3f}, and {run.queue} was paused at {order.done:.3f}."


def none_starts_after_its_expiry(story, history):
    for life in history.lives.values():
        # A worker that died with its message may have begun it, for all that anyone can tell.
        if life.runs and not life.cut_offs and life.runs[0].began > life.expires + _MOMENT:
            yield f"{life} first started at {life.runs[0].began:.3f}, and had expired at {life.expires:.3f}."


def a_job_that_has_begun_does_not_expire(story, history):
    for life in history.lives.values():
        for at in (discard.at for discard in life.discards if discard.expired):
            finished = life.succeeded < at or any(parked < at for parked, _ in life.parkings)
            if at < life.expires < math.inf:
                yield f"{life} was discarded as expired at {at:.3f}, before {life.expires:.3f}."
            # Of a job that came twice, one copy may expire while the other goes on.
            if life.runs and life.runs[0].began < at and not finished and not _has_ended(life, history, expiry=False):
                yield f"{life} began at {life.runs[0].began:.3f}, and was discarded as expired at {at:.3f}."


def none_repeats_without_a_cut_off(story, history):
    for life in history.lives.values():
        if life.cut_offs:
            continue
        for last, run in pairwise(life.runs):
            if run.began < last.ended or last.how == "succeeded":
                yield f"{life} started at {last.began:.3f} and again at {run.began:.3f}."
        failures = sum(run.how == "failed" for run in life.runs)
        if failures > (ATTEMPTS if life.job.retries else 1) * (1 + len(life.revivals)):
            yield f"{life} was tried {failures} times."


def limits_hold(story, history):
    runs = defaultdict(list)
    for life in history.lives.values():
        if life.job.limit:
            scope = "shared" if life.job.shares_limit else life.job.name
            runs[scope, life.call.key, life.job.limit] += [(life, run) for run in life.runs]
    for (_, _, limit), together in runs.items():
        for _, run in together:
            running = [str(life) for life, other in together if other.began <= run.began < other.ended]
            if len(running) > limit:
                yield f"{' and '.join(running)} ran at once at {run.began:.3f}, under a limit of {limit}."


def rates_hold(story, history):
    """Any period holds at most `n + burst` starts, and so any longer time one more for each further interval."""
    starts = defaultdict(list)
    for life in history.lives.values():
        if life.job.rate_interval:
            starts[life.job, life.call.key] += [run.began for run in life.runs]
    for (job, _), times in starts.items():
        for (first, began), (last, ended) in combinations(enumerate(sorted(times)), 2):
            if ended - began < (last - first - job.burst) * job.rate_interval - _ROUNDING:
                yield f"{job.name} started {last - first + 1} times from {began:.3f} to {ended:.3f}."


def the_last_call_runs(story, history):
    for life in history.lives.values():
        if not (life.job.debounce and life.answer == "accepted") or _has_ended(life, history, debounce=False):
            continue
        drops = [discard for discard in life.discards if not discard.expired]
        later = [other for other in _same_work(life, history) if other.called > life.called]
        if drops and not any(_stands_in(other, drop, history) for other in later for drop in drops):
            yield f"{life} was dropped at {drops[0].at:.3f}, and no later call stood in for it."


def debounced_calls_run_in_turn(story, history):
    for life in history.lives.values():
        if not life.job.debounce or life.called is None:
            continue
        for other in _same_work(life, history):
            for run in life.runs:
                if any(it.began <= run.began < it.ended for it in other.runs):
                    yield f"{life} started at {run.began:.3f}, while {other} ran."
                if history.faults or life.revivals or other.called <= life.called:
                    continue  # a fault may cost an extra run, and an operator may ask for one
                if other.runs and other.runs[0].began < run.began:
                    yield f"{life} started at {run.began:.3f}, after the later call {other}."
                certain = other.answer == "accepted" and not (other.call.expires or _cancels(other, history))
                if certain and not life.job.max_wait and other.answered < run.began - HEARD_WITHIN:
                    yield f"{life} started at {run.began:.3f}, though {other} had replaced it."


def only_a_live_job_drops_a_new_one(story, history):
    for life in history.lives.values():
        if life.job.discards and life.sent is None:
            for drop in life.discards:
                rivals = [other for other in _same_work(life, history) if _may_count(other, drop, history)]
                if len(rivals) < life.job.limit:
                    yield f"{life} was dropped at {drop.at:.3f}, with {len(rivals)} like it waiting or running."


def a_live_job_drops_a_new_one(story, history):
    """In doubt a new job is accepted, so this holds only without faults, and where the senders knew the job."""
    for life in history.lives.values():
        if life.job.discards and life.sent is not None and life.sender_knew_it and not history.faults:
            rivals = [other for other in _same_work(life, history) if _surely_counts(other, life.sent, history)]
            if len(rivals) >= life.job.limit:
                yield f"{life} was let in at {life.sent:.3f}, beside {' and '.join(map(str, rivals))}."


def jobs_run_as_their_tenant(story, history):
    for life in history.lives.values():
        for run in life.runs:
            if run.tenant != life.call.tenant:
                yield f"{life} ran as {run.tenant}."


def flows_keep_their_order(story, history):
    for flow in story.flows:
        for before, stage in pairwise(flow.stages):
            labels = [call.label for call in before]
            for life in (history.lives[call.label] for call in stage):
                for run in life.runs:
                    if flow.tolerates(before):
                        unfinished = [it for it in labels if not _has_ended(history.lives[it], history, by=run.began)]
                    else:
                        unfinished = [it for it in labels if history.lives[it].succeeded > run.began]
                        value = labels if len(labels) > 1 else labels[0]
                        if run.previous != value and not life.job.discards:
                            yield f"{life} was given {run.previous!r}."
                    if unfinished:
                        yield f"{life} started at {run.began:.3f}, before {unfinished[0]} had ended."
        members = [history.lives[call.label] for stage in flow.stages for call in stage]
        flawless = all(it.succeeded < math.inf and not (it.parkings or it.cut_offs) for it in members)
        if flawless and history.lives[flow.alert.label].runs and not any(_cancels(it, history) for it in members):
            yield f"{flow.label} has succeeded, and its on_failure ran."


def results_tell_the_end(story, history):
    for life in history.lives.values():
        if life.result is None or not _is_owed(life, history):
            continue
        if life.result == "unknown" and not (life.sender_knew_it or life.runs):
            continue  # it was ended by workers that could not know that it keeps a result
        if _cancels(life, history) or life.cut_offs:
            expected = ["succeeded", "discarded", "cancelled"]
        else:
            expected = ["succeeded"] if life.succeeded < math.inf else ["discarded"]
        if life.result not in expected:
            yield f"The result of {life} is {life.result}, and not {' or '.join(expected)}."
    for label, state in history.flow_results.items():
        if state not in ("succeeded", "discarded", "cancelled"):
            yield f"The result of {label} is still {state}."


def nothing_stays(story, history):
    for leftover in history.leftovers:
        yield f"{leftover}."


def no_error_escapes(story, history):
    yield from history.errors


INVARIANTS = [
    no_error_escapes,
    every_accepted_job_ends,
    none_waits_without_cause,
    none_is_given_up_without_cause,
    none_starts_early,
    none_starts_after_its_cancel,
    none_starts_on_a_paused_queue,
    none_starts_after_its_expiry,
    a_job_that_has_begun_does_not_expire,
    none_repeats_without_a_cut_off,
    limits_hold,
    rates_hold,
    the_last_call_runs,
    debounced_calls_run_in_turn,
    only_a_live_job_drops_a_new_one,
    a_live_job_drops_a_new_one,
    jobs_run_as_their_tenant,
    flows_keep_their_order,
    results_tell_the_end,
    nothing_stays,
]


def breaches(story, history):
    """By each invariant that is broken, its first breach."""
    found = {invariant.__name__: next(invariant(story, history), None) for invariant in INVARIANTS}
    return {name: breach for name, breach in found.items() if breach}


def _is_owed(life, history):
    """Whether it was accepted and, in a flow, has had its turn."""
    if not life.flow:
        return life.answer == "accepted"
    return (
        history.flow_answers.get(life.flow.label) == "accepted"
        and all(it.succeeded < math.inf and not _may_have_failed(it, history) for it in _before(life, history))
        and all(_has_ended(it, history) for it in _before(life, history, tolerated=True))
    ) or life.sent is not None


def _before(life, history, *, tolerated=False):
    """The members of the earlier stages of its flow: those whose failure stops the flow, or else the others."""
    members = []
    for stage in life.flow.stages if life.flow else []:
        if life.call in stage:
            break
        if life.flow.tolerates(stage) == tolerated:
            members += [history.lives[call.label] for call in stage]
    return members


def _may_have_failed(life, history):
    """Whether its flow may have heard of another end than its success, which came from a second copy or too late."""
    return bool(_cancels(life, history) or (life.cut_offs and (life.discards or life.is_parked)))


def _has_failed(flow, history):
    for stage in flow.stages:
        lives = [history.lives[call.label] for call in stage]
        if not flow.tolerates(stage):
            if any(_is_owed(it, history) and it.succeeded == math.inf and _has_ended(it, history) for it in lives):
                return True
        elif any(order.target == flow.label for order in history.orders):
            return False  # the flow may have been cancelled in this stage, whose members call no on_failure
    return False


def _has_ended(life, history, *, by=math.inf, expiry=True, debounce=True):
    """Whether it has come to some end. Other invariants judge whether that was the right one."""
    if life.succeeded < by or any(order.given < by for order in _cancels(life, history)):
        return True
    if life.is_parked or (by < math.inf and any(at < by for at, _ in life.parkings)):
        return True
    for discard in life.discards:
        if discard.expired:
            counts = expiry
        else:
            counts = (debounce and life.job.debounce) or (life.job.discards and not life.runs)
        if counts and discard.judged_from < by:
            return True
    return False


def _cancels(life, history, *, surely=False):
    """The orders that may cover it, or those that must."""
    found = []
    for order in history.orders:
        if order.verb == "cancel":
            covers = order.target == life.call.label or (life.flow and order.target == life.flow.label)
        elif order.verb == "cancel all calls of" and order.target == life.job.name and life.called is not None:
            covers = (life.sent or math.inf) < order.given if surely else life.called <= order.over
        else:
            covers = False
        if covers:
            found.append(order)
    return found


def _pauses_of(queue, history):
    """Each time from a pause of this queue to its next resume."""
    orders = [order for order in history.orders if fnmatchcase(queue, order.target)]
    for pause in (order for order in orders if order.verb == "pause"):
        resumes = [order.over for order in orders if order.verb == "resume" and order.given > pause.over]
        yield pause.given, min(resumes, default=math.inf)


def _has_heard(order, by, history, process=None):
    """A process knows of what was done before it started, and of the rest once the store has answered for a while."""
    if order.done > by:
        return False
    if process and process.born > order.done:
        return True
    since = order.done
    for began, ended in sorted(history.store_troubles):
        if began < since + HEARD_WITHIN:
            since = max(since, ended)
    return by > since + HEARD_WITHIN


def _same_work(life, history):
    same = life.job, life.call.key, life.call.tenant
    others = [other for other in history.lives.values() if other is not life and other.called is not None]
    return [other for other in others if (other.job, other.call.key, other.call.tenant) == same]


def _stands_in(later, drop, history):
    """Whether a later debounced call has run, or could still be expected to when the earlier one was dropped."""
    if later.sent is None or later.sent > drop.at:
        return False
    if later.runs:
        return True
    cancels = _cancels(later, history, surely=True)
    return later.expires > drop.judged_from and not any(_has_heard(it, drop.judged_from, history) for it in cancels)


def _end_of(life, history):
    ends = [life.succeeded, *(discard.at for discard in life.discards)]
    ends += [order.done for order in _cancels(life, history, surely=True)]
    if life.parkings and not life.revivals:
        ends.append(life.parkings[0][0])
    if not life.runs:
        ends.append(life.expires)
    return min(ends)


def _may_count(life, drop, history):
    """Whether it may have been waiting or running when another call was dropped."""
    at = drop.at
    if life.sent is None:
        is_being_sent = not life.discards and life.called <= at
        return is_being_sent and (life.answered is None or life.answered > drop.judged_from or bool(history.faults))
    if life.called > at:
        return False
    if any(run.began <= at <= run.ended + _MOMENT for run in life.runs):
        return True
    return at <= _end_of(life, history) + (_FORGOTTEN if any(it <= at for it in history.faults) else _MOMENT)


def _surely_counts(life, at, history):
    if life.sent is None or not life.sender_knew_it or not at - _FORGOTTEN < life.sent < at - _MOMENT:
        return False
    if life.parkings or any(order.given < at for order in _cancels(life, history)):
        return False
    return at < _end_of(life, history) - _MOMENT
