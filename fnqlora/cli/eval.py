"""`fnqlora eval`."""

import contextlib
import dataclasses
import json
import math
from pathlib import Path
from typing import Any

from fnqlora import data
from fnqlora.cli import asking, eval_data, eval_text, values
from fnqlora.cli.flags.inference import EvalFlags
from fnqlora.cli.startup import CONSOLE
from fnqlora.core.checks import check_length
from fnqlora.data import report
from fnqlora.data.images.features import FeatureCache
from fnqlora.data.steps import Division
from fnqlora.errors import UserError
from fnqlora.evaluate import answers, built_in, figures, labels, rewards
from fnqlora.evaluate.agent.agent import Agent
from fnqlora.evaluate.judge import Judge, Scores, Verdict, answerable, joined
from fnqlora.evaluate.policy import Policy
from fnqlora.io.export import predictions
from fnqlora.runs.trained import Trained
from fnqlora.train import inputs, objectives

_AT_ONCE, _MICRO_TOKENS = 32, 4096  # examples and tokens in a pass
EXACT_MATCH = "exact_match"  # its name in the results, where a flag other than --metric asks for it


def main(flags: EvalFlags) -> None:
    trained = values.trained(flags)
    if trained.lora is None and not flags.base:
        raise UserError(f"{flags.run} is a bare model, so --no-base leaves nothing to score. Leave it out.")
    adapters = {"base": None} if flags.base else {}
    adapters |= {} if trained.lora is None else {"adapter": trained.lora}
    if flags.tasks:
        _run_tasks(flags, trained, adapters)
        return

    agent = values.agent(flags, trained)
    asked = _asked_metrics(flags)
    asked = _with_rewards(asked, flags, trained, agent) if agent else asked
    keep_rows = bool(asked or (trained.record and trained.record.metrics))
    rows = eval_data.read(flags, trained, keep_rows)
    inherited = () if flags.metric else _metrics_of_the_run(trained, rows, flags.data)
    asked = tuple(metric for metric in asked if metric.name not in [other.name for other in inherited])
    scored = None if agent else eval_data.with_replies(rows, flags.data, needed=not (asked or inherited))
    check_length(trained.model, (scored or rows).longest)
    inputs.check_images(trained.model, rows)
    if trained.notes.get("images", {}).get("always") and (blind := int((rows.image_facts[:, 0] == 0).sum())):
        CONSOLE.warn(f"{blind:,} of these rows have no image, and every row of training had one. See --data.image.")
    features = FeatureCache()
    rows, scored = features.serving(rows), scored and features.serving(scored)
    try:
        judge = _judge(flags, trained, scored or rows, inherited + asked, agent)
    except UserError as error:
        if not (inherited and scored):
            raise
        judge = _judge(flags, trained, scored, asked, agent)
        CONSOLE.warn(f"The run's metrics are left out. {error}")
    model, unread = trained.open_base()
    features.fill(model, [(rows, range(len(rows)))], dataclasses.replace(CONSOLE, quiet=flags.json))
    base, results, details = unread.read(CONSOLE), dict[str, dict[str, float]](), dict[str, Any]()
    seed = trained.record.settings["seed"] if trained.record else 0
    for name, lora in adapters.items():
        policy, is_last = Policy(model, base, lora, seed=seed), name == list(adapters)[-1]
        results[name] = _loss(policy, scored, name) if scored else {}
        if judge:
            verdicts, scores = _answer(policy, judge, flags.predictions if is_last else None)
            results[name] |= {metric: figures.mean(found) for metric, found in scores.items()}
            details = _details(judge, trained, verdicts, scores) if is_last else {}

    if flags.json:
        counts = {"examples": len(scored or rows), **report.as_json(judge.dataset if judge else scored or rows)}
        known = {name: {k: v if math.isfinite(v) else None for k, v in row.items()} for name, row in results.items()}
        CONSOLE.show(json.dumps(counts | known | details, indent=2))
        return
    dataset = scored or rows
    CONSOLE.say(
        report.size(dataset), *report.tallies(dataset.stats), *report.removals(judge.dataset if judge else dataset)
    )
    CONSOLE.show(*eval_text.table(results), *eval_text.details(details, list(adapters)[-1]))
    if not judge and trained.notes.get("labels"):
        CONSOLE.show("", "It is a classifier. --choices auto gives its accuracy, and figures by class.")
    if flags.predictions:
        CONSOLE.show(f"Each row is in {flags.predictions}, with its prediction.")


def _asked_metrics(flags: EvalFlags) -> tuple[rewards.Reward, ...]:
    metrics = rewards.resolve(flags.metric, "metric")
    if {"loss", "perplexity"} & {metric.name for metric in metrics}:
        raise UserError("--metric names a function loss or perplexity, which eval gives already. Rename it.")
    if flags.exact_match or flags.predictions or flags.choices:
        metrics += (rewards.resolve(["exact-match"], "metric")[0]._replace(name=EXACT_MATCH),)
    return metrics


def _with_rewards(
    asked: tuple[rewards.Reward, ...], flags: EvalFlags, trained: Trained, agent: Agent
) -> tuple[rewards.Reward, ...]:
    """What episodes are scored by: also the environment, and unless metrics are named, the run's built-in rewards."""
    stored = trained.record.fixed.get("grpo", {}).get("reward", []) if trained.record and not flags.metric else []
    found = rewards.resolve([name for name in stored if name in built_in.REWARDS], "metric") + agent.rewards("metric")
    if not (found or asked or (trained.record and trained.record.metrics)):
        raise UserError("Nothing would score the episodes. Pass --metric, such as your reward's FILE.py:NAME.")
    if (found or flags.metric) and not flags.exact_match:  # Predictions alone then ask for no reference.
        asked = tuple(metric for metric in asked if metric.name != EXACT_MATCH)
    return asked + found if flags.metric else found + asked


def _metrics_of_the_run(trained: Trained, rows: data.Dataset, config: data.DataConfig) -> tuple[rewards.Reward, ...]:
    """For rows of the shape that it had. A file is run only if the user names it: the run may be anyone's."""
    if trained.record is None or (config.path and not set(rows.stats.shapes) <= set(trained.notes["shapes"])):
        return ()
    of_the_run = trained.record.metrics
    if others := [name for name, identity in of_the_run.items() if identity not in built_in.REWARDS]:
        CONSOLE.warn(f"The run's metric {others[0]} is a function of yours. Pass --metric FILE.py:NAME to score it.")
    return rewards.resolve([identity for identity in of_the_run.values() if identity in built_in.REWARDS], "metric")


def _judge(
    flags: EvalFlags, trained: Trained, dataset: data.Dataset, metrics: tuple[rewards.Reward, ...], agent: Agent | None
) -> Judge | None:
    if not metrics:
        return None
    model = trained.model
    asked = {"predictions": flags.predictions, "choices": flags.choices, "exact_match": flags.exact_match}
    replies = answers.ReplyFormat.of(model, answers.trained_tokenizer(dataset), trained.chat or bool(dataset.template))
    choices = asking.choices(flags.choices, trained, replies) if flags.choices else None
    context = model.context and model.context - (choices.room if choices else 0)
    rows = answerable(dataset, context, next((name for name, value in asked.items() if value), "metrics"))
    as_in_grpo = trained.notes.get("sampled") and (agent or not any(asked.values()))  # to give what it logged
    room = trained.notes["longest_reply"] if as_in_grpo else None
    return Judge(rows, replies, metrics, choices, to_be_read=flags.predictions is not None, room=room, agent=agent)


def _loss(policy: Policy, dataset: data.Dataset, name: str) -> dict[str, float]:
    division = Division(_MICRO_TOKENS, policy.model.can_share_prefixes, not policy.model.skeleton.packed)
    with CONSOLE.counting(f"Scoring the {name}", len(dataset)) as advance:
        loss = objectives.sft().evaluate(policy, dataset, division, _AT_ONCE, advance)["loss"]
    return {"loss": loss, "perplexity": math.exp(min(loss, 700))}


def _answer(policy: Policy, judge: Judge, to: Path | None) -> tuple[list[Verdict], Scores]:
    dataset, verdicts, scores = judge.dataset, list[Verdict](), list[Scores]()
    spellings = dict(reversed(dataset.stats.headers))
    with contextlib.ExitStack() as stack:
        advance = stack.enter_context(CONSOLE.counting("Answering", len(dataset)))
        progress = stack.enter_context(predictions.writing(to)) if to else None
        for items in judge.parts(range(len(dataset))):
            last, earlier = judge.answer(policy, items, advance)
            scores.append(judge.score(policy, 0, last, earlier))
            verdicts += last
            for verdict in last if progress else ():
                row = dataset.row(verdict.item)  # One that is no conversation has its prompt's text instead.
                columns = row.columns if row.messages else {"prompt": judge.asked(verdict)}
                as_written = {spellings.get(name, name): x for name, x in columns.items()}
                progress.add(as_written, _fields(judge, verdict))  # type: ignore[union-attr]
            for episode in filter(None, (verdict.episode for verdict in last)):
                scores.append({name: [count] for name, count in episode.counts.items()})
                episode.environment = episode.tools = None  # which may hold a connection
    return verdicts, joined(scores)


def _fields(judge: Judge, verdict: Verdict) -> dict[str, Any]:
    answer = verdict.answer
    calls = {"reference_tool_calls": answer.expected.tool_calls} if answer.expected.tool_calls else {}
    added = {"reference": answer.expected.content, **calls, "correct": answer.correct}
    if verdict.episode:
        completion = judge.completion(verdict)
        added = (added if completion.reference else {}) | {"episode": completion.for_rewards}
    return predictions.fields(answer.given, verdict.confidence) | added


def _details(judge: Judge, trained: Trained, verdicts: list[Verdict], scores: Scores) -> dict[str, Any]:
    """Of the first metric, and for a classifier, by class."""
    headline = judge.metrics[0].name
    found: dict[str, Any] = {"headline": {"metric": headline, "interval": figures.interval(scores[headline])}}
    of_the_rows = labels.find(judge.dataset, judge.replies)
    known = judge.labels.texts if judge.labels else trained.notes.get("labels") or []
    if judge.labels and (strangers := {verdict.answer.expected.content for verdict in verdicts} - set(known)):
        CONSOLE.warn(f"{len(strangers):,} of the rows' labels are not among the choices, such as {min(strangers)!r}.")
    has_classes = of_the_rows.labels and (of_the_rows.repeat or set(of_the_rows.labels) & set(known))
    if judge.labels or (has_classes and not judge.agent):
        return found | {"classification": figures.classification(judge, verdicts, known)}
    best = max((score for score in scores[headline] if not math.isnan(score)), default=0)
    ranked = sorted((score, i) for i, score in enumerate(scores[headline][: len(verdicts)]) if score < max(best, 1))
    return found | {"worst": figures.worst(judge, [verdicts[i] for _, i in ranked])}


def _run_tasks(flags: EvalFlags, trained: Trained, adapters: dict[str, Any]) -> None:
    from fnqlora.evaluate import harness

    tasks = harness.Tasks(flags.tasks, flags.limit, flags.shots)
    model, unread = trained.open_base()
    results = {
        name: tasks.run(Policy(model, unread.read(CONSOLE), lora), trained.tokenizer, CONSOLE)
        for name, lora in adapters.items()
    }
    CONSOLE.show(*[json.dumps(results, indent=2)] if flags.json else eval_text.tasks(results))
