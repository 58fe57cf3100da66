// The page's first line: what is eating the budget, and why.

import { el, ms, percent } from "./dom.js";

export const HEALTHY = 0.4;
export const AT_RISK = 0.85;

const ACTIONS = {
  cut: "cut short",
  preempted: "preempted",
  queued: "waited for a slot",
  shard_missing: "lacked a shard",
  batch: "batched",
  fallback: "sent to a fallback",
  static: "given a static answer",
  skip: "skipped",
  filter: "stopped by the guard",
  cache: "answered from a stale cache",
  retry: "retried",
  hedge: "hedged",
  cache_hit: "answered from the cache",
  would: "would have been degraded",
};

export function level(use) {
  return use >= AT_RISK ? "bad" : use > HEALTHY ? "warn" : "good";
}

/** Long answers are meant to take all the time that generation can borrow, so it goes by its median. */
export function judgedRank(stage) {
  return stage.fills_allowance ? "p50" : "p95";
}

/** The commonest errors and actions, as shares of the stage's calls. */
export function causes(figures, actions = ACTIONS) {
  const errors = Object.entries(figures.errors).map(([code, count]) => [code.replaceAll("_", " "), count]);
  return [...errors, ...Object.entries(actions).map(([action, words]) => [words, figures.actions[action] ?? 0])]
    .filter(([, count]) => count > 0)
    .sort((one, other) => other[1] - one[1])
    .slice(0, 3)
    .map(([words, count]) => `${percent(count / figures.count)} ${words}`);
}

export function pace({ queue_ms: queue, first_token_ms: first, ms_per_token: each }) {
  const parts = [
    queue?.p95 >= 1 && `${ms(queue.p95)} in the queue`,
    first && `${ms(first.p95)} to the first token`,
    each && `${ms(each.p95)} a token`,
  ].filter(Boolean);
  return parts.length ? [`${new Intl.ListFormat("en-GB").format(parts)} at p95`] : [];
}

function outages(stage, upstreams) {
  const down = stage.upstreams.filter((name) => upstreams[name].replicas.every((each) => each.state === "down"));
  const open = stage.breakers.filter((each) => each.open && !each.idle && !down.includes(each.upstream));
  return [...down.map((name) => `${name} is down`), ...open.map((each) => `${each.upstream} is ${each.cause}`)];
}

function missedTargets({ targets }, runs) {
  if (!runs.count) return [];
  const onTime = 1 - runs.missed / runs.count;
  const late = Object.entries(runs.elapsed_ms).filter(([name, value]) => value > (targets[`${name}_ms`] ?? Infinity));
  const words = late.map(([name]) => `${name} is above its target`);
  return onTime < targets.on_time ? [`${percent(onTime)} of runs are answered on time`, ...words] : words;
}

function finding(pipeline, called, runs) {
  const worstBy = (measure) => called.toSorted((one, other) => measure(other) - measure(one))[0];
  const share = (stage, ...results) =>
    results.reduce((sum, result) => sum + (stage.figures.results[result] ?? 0), 0) / stage.figures.count;
  const slowness = (stage) => [...pace(stage.figures), ...causes(stage.figures)];
  const trouble = (stage) => [...stage.outages, ...causes(stage.figures, {})];

  // First, since the stage that it starves would otherwise get the blame.
  const reserved = pipeline.stages.reduce((sum, stage) => sum + (stage.upstream ? 0 : (stage.budget_ms ?? 0)), 0);
  const unplanned = (runs.mean_application_ms ?? 0) - reserved;
  const inStages = Object.values(runs.mean_stage_ms ?? {}).reduce((sum, spent) => sum + spent, 0);
  if (unplanned > Math.max(HEALTHY * pipeline.budget_ms, inStages)) {
    const words = `spends ${ms(runs.mean_application_ms)} of the ${ms(pipeline.budget_ms)} between calls, on average`;
    return [level(unplanned / pipeline.budget_ms), "The application", words, []];
  }
  // The first stage only carries the message.
  const firstStage = worstBy((stage) => stage.figures.actions.refuse_run ?? 0);
  const refused = (firstStage.figures.actions.refuse_run ?? 0) / firstStage.figures.count;
  if (refused >= 0.05) {
    const later = called.filter((stage) => stage !== firstStage);
    const queued = (stage) => ((stage.figures.actions.queued ?? 0) + (stage.figures.actions.shed ?? 0)) / stage.figures.count;
    const full = later.toSorted((one, other) => queued(other) - queued(one))[0] ?? firstStage;
    return ["bad", full.name, `is full, so ${percent(refused)} of new runs are refused`, slowness(full)];
  }
  const refusing = worstBy((stage) => share(stage, "refused"));
  if (share(refusing, "refused") >= 0.5) {
    return ["bad", refusing.name, `gets a 4xx for ${percent(share(refusing, "refused"))} of its calls`, trouble(refusing)];
  }
  const failing = worstBy((stage) => share(stage, "failed") + (stage.outages.length && share(stage, "failed") ? 1 : 0));
  if (share(failing, "failed") >= (failing.outages.length ? Number.MIN_VALUE : 0.05)) {
    return ["bad", failing.name, `fails ${percent(share(failing, "failed"))} of its calls`, trouble(failing)];
  }
  const degrading = worstBy((stage) => share(stage, "shortened") + stage.outages.length);
  if (degrading.outages.length || share(degrading, "shortened") >= 0.25) {
    const words = `shortens or replaces ${percent(share(degrading, "shortened"))} of its answers`;
    return ["bad", degrading.name, words, degrading.outages.length ? trouble(degrading) : slowness(degrading)];
  }
  const use = (stage) => (stage.budget_ms && stage.figures.budget_use?.[judgedRank(stage)]) ?? 0;
  const tightest = worstBy(use);
  if (tightest.budget_ms && (use(tightest) > HEALTHY || !runs.missed)) {
    const time = tightest.borrows ? "the time that it can use" : ms(tightest.budget_ms);
    const words = `is the tightest stage, using ${percent(use(tightest))} of ${time} at ${judgedRank(tightest)}`;
    return [level(use(tightest)), tightest.name, words, slowness(tightest)];
  }
  // No single call is slow, as in an agent loop, so the stage with most of a run's time is the one to look at.
  const spent = (stage) => runs.mean_stage_ms?.[stage.name] ?? stage.figures.elapsed_ms.p50;
  const longest = worstBy(spent);
  return ["idle", longest.name, `takes the most time, about ${ms(spent(longest))} a run`, slowness(longest)];
}

export function diagnosis(pipeline, upstreams, data) {
  const called = pipeline.stages
    .filter((stage) => data.stages[stage.name]?.count)
    .map((stage) => ({ ...stage, figures: data.stages[stage.name], outages: outages(stage, upstreams) }));
  const others = data.in_trouble.map((name) => {
    const link = el("a", name);
    link.href = `#${new URLSearchParams({ pipeline: name })}`;
    return link;
  });
  const elsewhere = others.length > 0 && el("span.bad", "Other pipelines in trouble:", others);
  if (!called.length) return [el("span.idle", "No calls in the last few minutes."), elsewhere];
  const [kind, who, words, reasons] = finding(pipeline, called, data.runs);
  const missed = missedTargets(pipeline, data.runs);
  const sentences = [reasons.length > 0 && ` Why: ${reasons.join(", ")}.`, missed.length > 0 && ` ${missed.join("; ")}.`];
  return [el(`span.${missed.length ? "bad" : kind}`, el("strong", who), ` ${words}.`, sentences), elsewhere];
}
