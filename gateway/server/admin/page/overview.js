// The figures of one pipeline: the tiles, budget use, where the time goes, and its upstreams.

import { counted, el, hue, ms, number, percent, placed, table, titled } from "./dom.js";
import { AT_RISK, HEALTHY, causes, judgedRank, level, pace } from "./diagnosis.js";

const FULL_TRACK = 1.5;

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
  const goalNote = `target ${Number((goal * 100).toFixed(4))}%, ${counted(runs.count, "run")}`;
  return [
    tile("Answered on time", percent(onTime), goalNote, onTime >= goal ? "good" : "bad"),
    percentiles,
    tile("Whole answers", share("whole"), `${share("shortened")} short, ${share("failed")} failed`),
    linked,
  ];
}

function useBars(pipeline, stage, { elapsed_ms: elapsed, budget_use: uses }) {
  const bar = (name) => {
    const use = uses[name];
    const isJudged = name === "p50" || name === judgedRank(stage);
    const marks = [HEALTHY, AT_RISK].map((share) => placed(el("i.mark"), share / FULL_TRACK));
    const fill = placed(el(`i.fill.${isJudged ? level(use) : "hue-none"}`), 0, use / FULL_TRACK);
    const track = el("span.track", fill, marks, placed(el("i.mark.limit"), 1 / FULL_TRACK));
    return el("div.use", el("span.muted", name), track, el(`b.${isJudged ? level(use) : "muted"}`, percent(use)), ms(elapsed[name]));
  };
  const plain = (name) => {
    const fill = placed(el(`i.fill.${hue(pipeline, stage.name)}`), 0, elapsed[name] / pipeline.budget_ms);
    const track = titled("It has no budget of its own, so this is of the pipeline's", el("span.track", fill));
    return el("div.use", el("span.muted", name), track, el("b"), ms(elapsed[name]));
  };
  return ["p50", "p95"].map(stage.budget_ms && uses ? bar : plain);
}

export function stages(pipeline, data) {
  const rows = pipeline.stages.map((stage) => {
    const figures = data.stages[stage.name];
    const notes = [stage.owner && `owner ${stage.owner}`, stage.priority !== "normal" && `${stage.priority} priority`, stage.mode === "observe" && "observed"].filter(Boolean);
    const name = el("th", el(`i.dot.${hue(pipeline, stage.name)}`), stage.name, el("small", notes.join(", ")));
    const budget = el("td.number", stage.budget_ms ? ms(stage.budget_ms) : "none", stage.auto && el("small", "auto"));
    if (!figures?.count) {
      const note = el("td.muted", figures ? "No calls" : "Reserved for the application, and measured as its time between calls");
      note.colSpan = 5;
      return el("tr", name, budget, note);
    }
    const share = (result, kind) => {
      const count = (figures.results[result] ?? 0) + (result === "failed" ? (figures.results.refused ?? 0) : 0);
      return titled(result, el(`td.number.${count ? kind : "muted"}`, percent(count / figures.count)));
    };
    const why = el("td.why", [...pace(figures), causes(figures).join(", ")].map((line) => el("div", line)));
    const counts = [titled("calls", el("td.number", number(figures.count))), share("shortened", "warn"), share("failed", "bad")];
    return el("tr", name, budget, el("td.bars", useBars(pipeline, stage, figures)), counts, why);
  });
  const figure = (heading) => el("th.number", heading);
  const hasBudgets = pipeline.stages.some((stage) => stage.budget_ms);
  const use = hasBudgets ? "Budget used (marks at 40%, 85% and 100%)" : "Time, out of the pipeline's budget";
  return table(["Stage", figure("Budget"), use, ...["Calls", "Shortened", "Failed"].map(figure), "Why"], rows);
}

export function tenants(pipeline, data) {
  const units = ["runs", "calls"].filter((unit) => data.tenants.some((tenant) => tenant[unit].count));
  const cells = ({ count, on_time: onTime, whole }) => {
    const kind = !count ? "muted" : onTime / count < pipeline.targets.on_time ? "bad" : "good";
    const share = (part) => (count ? percent(part / count) : "-");
    return [el("td.number", number(count)), el(`td.number.${kind}`, share(onTime)), el("td.number", share(whole))];
  };
  const rows = data.tenants.map((tenant) => el("tr", el("th", tenant.name), units.map((unit) => cells(tenant[unit]))));
  const headings = units.flatMap((unit) => [unit === "runs" ? "Runs" : "Calls", "On time", "Whole"]);
  return table(["Tenant", ...headings.map((heading) => el("th.number", heading))], rows);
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

export function pools(pipeline, status) {
  const names = new Set(pipeline.stages.flatMap((stage) => stage.upstreams).map((name) => status.upstreams[name].pool));
  names.delete(null);
  if (!names.size) return el("p.muted", "No upstream of this pipeline has a max_concurrency or a pool.");
  const listed = (counts) => Object.entries(counts).filter(([, count]) => count).map(([word, count]) => `${count} ${word}`);
  const rows = [...names].map((name) => {
    const { limit, in_use: held, queued } = status.pools[name];
    const used = Object.values(held).reduce((sum, count) => sum + count);
    const fill = placed(el(`i.fill.${used < limit ? "hue-none" : "warn"}`), 0, used / limit);
    const slots = el("td.slots", titled(listed(held).join(", "), el("span.track", fill)));
    const waiting = listed(queued).join(", ");
    const count = el("td.number", `${used} of ${limit}`, held.abandoned > 0 && el("small", `${held.abandoned} abandoned`));
    return el("tr", el("th", name), slots, count, el(waiting ? "td.warn" : "td.muted", waiting || "none"));
  });
  return table(["Pool", "In use", "", "Waiting"], rows);
}

export function upstreams(pipeline, all) {
  const names = new Set([pipeline.entry ?? [], ...pipeline.stages.map((stage) => stage.upstreams)].flat());
  const rows = [...names].map((name) => {
    const breakers = pipeline.stages.flatMap((stage) =>
      stage.breakers.filter((breaker) => breaker.upstream === name).map((breaker) => ({ ...breaker, stage })),
    );
    const open = breakers.filter((breaker) => breaker.open);
    const state = open.length
      ? open.map(({ stage, cause, idle }) =>
          el(idle ? "div.muted" : "div.bad", el("b", "open"), ` for ${stage.name}: ${idle ? "no call to probe with" : cause}`),
        )
      : el(breakers.length ? "span.good" : "span.muted", breakers.length ? "closed" : "none");
    const differ = new Set(all[name].replicas.filter((each) => each.serves).map((each) => String(each.serves))).size > 1;
    const replicas = all[name].replicas.map(({ url, state: known, checked, in_flight: calls, serves, server_load: load }) => {
      const state = known === "ready" && !checked ? "not checked" : known;
      const kind = { ready: "good", warming: "warn", "not checked": "muted" }[state] ?? "bad";
      const address = el("code", url.replace(/^http:\/\//, ""));
      const facts = [
        calls > 0 && `${calls} in flight`,
        load?.others > 0 && `${number(load.others)} from other callers`,
        load?.waiting > 0 && `${number(load.waiting)} waiting there`,
        differ && serves && `has ${serves.slice(0, 3).join(", ")}${serves.length > 3 ? " and more" : ""}`,
      ].filter(Boolean);
      return el("div", el(`span.${kind}`, state), " ", address, facts.length > 0 && el("span.muted", ` ${facts.join(", ")}`));
    });
    return el("tr", el("th", name), el("td", state), el("td", replicas));
  });
  return table(["Upstream", "Breaker", "Replicas"], rows);
}
