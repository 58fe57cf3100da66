// The figures of one pipeline: the verdict, the tiles, budget use, where the time goes, and its upstreams.

import { el, hue, ms, number, percent, placed, table, titled } from "./dom.js";

const HEALTHY = 0.4;
const AT_RISK = 0.85;
const FULL_TRACK = 1.5;
const ACTIONS = {
  cut: "cut at the deadline",
  fallback: "sent to a fallback",
  static: "given a static answer",
  skip: "skipped",
  cache: "answered from a stale cache",
  breaker_open: "met an open breaker",
  retry: "retried",
  hedge: "hedged",
  cache_hit: "answered from the cache",
  would: "would have been degraded",
};

function level(use) {
  return use >= AT_RISK ? "bad" : use > HEALTHY ? "warn" : "good";
}

/** The commonest errors and actions, as shares of the stage's calls. */
function causes(figures) {
  const errors = Object.entries(figures.errors).map(([code, count]) => [code.replaceAll("_", " "), count]);
  const actions = Object.entries(ACTIONS).map(([action, words]) => [words, figures.actions[action] ?? 0]);
  return [...errors, ...actions]
    .filter(([, count]) => count > 0)
    .sort((one, other) => other[1] - one[1])
    .slice(0, 3)
    .map(([words, count]) => `${percent(count / figures.count)} ${words}`);
}

function pace({ first_token_ms: first, ms_per_token: each }) {
  const parts = [first && `${ms(first.p95)} to the first token`, each && `${ms(each.p95)} a token`].filter(Boolean);
  return parts.length ? [`${parts.join(" and ")} at p95`] : [];
}

export function verdict(pipeline, data) {
  const called = pipeline.stages
    .filter((stage) => data.stages[stage.name]?.count)
    .map((stage) => ({ ...stage, figures: data.stages[stage.name] }));
  const sentence = (kind, stage, words) => {
    const reasons = [...pace(stage.figures), ...causes(stage.figures)].join(", ");
    return el(`span.${kind}`, el("strong", stage.name), ` ${words}`, reasons && `. Why: ${reasons}`, ".");
  };
  const worstBy = (measure) => called.toSorted((one, other) => measure(other) - measure(one))[0];
  if (!called.length) return el("span.idle", "No calls in the last few minutes.");

  const failed = (stage) => (stage.figures.results.failed ?? 0) / stage.figures.count;
  const failing = worstBy(failed);
  if (failed(failing) >= 0.05) return sentence("bad", failing, `fails ${percent(failed(failing))} of its calls`);
  const broken = called.find((stage) => stage.breakers.some((breaker) => breaker.open));
  if (broken) return sentence("bad", broken, "has an open breaker");
  const degraded = (stage) => (stage.figures.results.shortened ?? 0) / stage.figures.count;
  const degrading = worstBy(degraded);
  if (degraded(degrading) >= 0.25) {
    return sentence("bad", degrading, `shortens or replaces ${percent(degraded(degrading))} of its answers`);
  }
  const use = (stage) => (stage.budget_ms ? stage.figures.elapsed_ms.p95 / stage.budget_ms : 0);
  const tightest = worstBy(use);
  if (!tightest.budget_ms) {
    const slowest = worstBy((stage) => stage.figures.elapsed_ms.p95);
    return sentence("idle", slowest, `is the slowest stage, with ${ms(slowest.figures.elapsed_ms.p95)} at p95`);
  }
  const words = `is the tightest stage, using ${percent(use(tightest))} of ${ms(tightest.budget_ms)} at p95`;
  return sentence(level(use(tightest)), tightest, words);
}

export function tiles(pipeline, { runs, stages }) {
  const tile = (name, value, note, kind = "plain") =>
    el("div.tile", el("span.muted", name), el(`strong.${kind}`, value), el("span.muted", note));
  const total = (key) => Object.values(stages).reduce((sum, stage) => sum + (stage[key] ?? 0), 0);
  const linked = total("count") > 0 && tile("Linked calls", percent(total("linked") / total("count")), "carry an id");
  if (!runs.count) {
    return [tile("End to end", "No runs yet", "Send one X-Budget-Id with all of a request's calls."), linked];
  }
  const onTime = 1 - runs.missed / runs.count;
  const goal = pipeline.targets.on_time;
  const share = (result) => percent((runs.results[result] ?? 0) / runs.count);
  const percentiles = Object.entries(runs.elapsed_ms).map(([name, value]) => {
    const target = pipeline.targets[`${name}_ms`];
    const note = target ? `target ${ms(target)}` : `budget ${ms(pipeline.budget_ms)}`;
    return tile(`End to end, ${name}`, ms(value), note, value > (target ?? pipeline.budget_ms) ? "bad" : "plain");
  });
  const goalNote = `target ${Number((goal * 100).toFixed(4))}%, ${runs.count.toLocaleString("en-US")} runs`;
  return [
    tile("Answered on time", percent(onTime), goalNote, onTime >= goal ? "good" : "bad"),
    percentiles,
    tile("Whole answers", share("whole"), `${share("shortened")} short, ${share("failed")} failed`),
    linked,
  ];
}

function useBars(stage, elapsed) {
  const bar = (name) => {
    const use = elapsed[name] / stage.budget_ms;
    const marks = [HEALTHY, AT_RISK].map((share) => placed(el("i.mark"), share / FULL_TRACK));
    const fill = placed(el(`i.fill.${level(use)}`), 0, use / FULL_TRACK);
    const track = el("span.track", fill, marks, placed(el("i.mark.limit"), 1 / FULL_TRACK));
    return el("div.use", el("span.muted", name), track, el(`b.${level(use)}`, percent(use)), ms(elapsed[name]));
  };
  const plain = (name) => el("div.use", el("span.muted", name), el("span"), el("b"), ms(elapsed[name]));
  return ["p50", "p95"].map(stage.budget_ms ? bar : plain);
}

export function stages(pipeline, data) {
  const rows = pipeline.stages.map((stage) => {
    const figures = data.stages[stage.name];
    const notes = [stage.owner && `owner ${stage.owner}`, stage.mode === "observe" && "observed"].filter(Boolean);
    const name = el("th", el(`i.dot.${hue(pipeline, stage.name)}`), stage.name, el("small", notes.join(", ")));
    const budget = el("td.number", stage.budget_ms ? ms(stage.budget_ms) : "none");
    if (!figures?.count) {
      const note = el("td.muted", figures ? "No calls" : "Reserved for the application");
      note.colSpan = 5;
      return el("tr", name, budget, note);
    }
    const share = (result, kind) => {
      const count = figures.results[result] ?? 0;
      return el(`td.number.${count ? kind : "muted"}`, percent(count / figures.count));
    };
    const why = el("td.why", [...pace(figures), causes(figures).join(", ")].map((line) => el("div", line)));
    const counts = [el("td.number", number(figures.count)), share("shortened", "warn"), share("failed", "bad")];
    return el("tr", name, budget, el("td.bars", useBars(stage, figures.elapsed_ms)), counts, why);
  });
  const figure = (heading) => el("th.number", heading);
  const use = "Budget used (marks at 40%, 85% and 100%)";
  return table(["Stage", figure("Budget"), use, ...["Calls", "Shortened", "Failed"].map(figure), "Why"], rows);
}

export function time(pipeline, { runs }) {
  if (!runs.count) return el("p.muted", "This needs linked runs.");
  const parts = pipeline.stages
    .filter((stage) => stage.upstream)
    .map(({ name }) => [name, runs.mean_stage_ms[name], hue(pipeline, name)]);
  parts.push(["the application, between calls", runs.mean_application_ms, "hue-none"]);
  const total = parts.reduce((sum, [, spent]) => sum + spent, 0) || 1;
  let from = 0;
  const fills = parts.map(([name, spent, colour]) =>
    titled(name, placed(el(`i.fill.${colour}`), from / total, (from += spent) / total)),
  );
  const rows = parts.map(([name, spent, colour]) =>
    el("tr", el("td", el(`i.dot.${colour}`), name), el("td.number", ms(spent)), el("td.number", percent(spent / total))),
  );
  return [el("span.track.tall", fills), el("table.tight", el("tbody", rows))];
}

export function upstreams(pipeline, all) {
  const names = new Set(pipeline.stages.flatMap((stage) => stage.upstreams));
  const rows = [...names].map((name) => {
    const breakers = pipeline.stages.flatMap((stage) =>
      stage.breakers.filter((breaker) => breaker.upstream === name).map((breaker) => ({ ...breaker, stage })),
    );
    const open = breakers.filter((breaker) => breaker.open);
    const state = open.length
      ? open.map(({ stage, cause }) => el("div.bad", el("b", "open"), ` for ${stage.name}: ${cause}`))
      : el(breakers.length ? "span.good" : "span.muted", breakers.length ? "closed" : "none");
    const replicas = all[name].replicas.map(({ url, state, in_flight: calls }) => {
      const kind = { ready: "good", warming: "warn" }[state] ?? "bad";
      const address = el("code", url.replace(/^http:\/\//, ""));
      return el("div", el(`span.${kind}`, state), " ", address, calls > 0 && el("span.muted", ` ${calls} in flight`));
    });
    return el("tr", el("th", name), el("td", state), el("td", replicas));
  });
  return table(["Upstream", "Breaker", "Replicas"], rows);
}
