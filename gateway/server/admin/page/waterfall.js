// One run, drawn from its log lines: a line that opens into its calls, their attempts and the gateway's decisions.

import { counted, el, hue, ms, placed, titled } from "./dom.js";

const MOST_CALLS_SHOWN = 20;
const RESULTS = { whole: "good", shortened: "warn", failed: "bad" };
const PROTOCOLS = { grpc: "gRPC", websocket: "WebSocket" };
const DEGRADED = ["partial", "fallback", "cached", "static", "skipped", "filtered"];

/** Dates keep only milliseconds, and a stage may be shorter than that. */
function unixMs(timestamp) {
  return Date.parse(timestamp) + Number(timestamp.slice(-4, -1)) / 1000;
}

function level(call) {
  if (call.status >= 400) return "bad";
  return call.outcome === "ok" ? "good" : DEGRADED.includes(call.outcome) ? "warn" : "bad";
}

export function waterfall({ run, calls }, pipelines) {
  const ordered = calls.toSorted((one, other) => unixMs(one.ts) - unixMs(other.ts));
  const [first] = ordered;
  const pipeline = pipelines[first.pipeline];
  const began = run?.started_ms ?? unixMs(first.ts);
  const start = (call) => unixMs(call.ts) - began - (call.paused_ms ?? 0);
  const charged = calls.filter((call) => call.charged !== false);
  const elapsed = Math.max(0, ...charged.map((call) => start(call) + call.elapsed_ms));
  const isAlone = !run && !calls.some((call) => call.linked);
  const deadline = isAlone ? first.allowance_ms : (run?.had_ms ?? first.remaining_in_ms);
  const width = Math.max(deadline, elapsed, 0.001);
  const span = (selector, from, length) => placed(el(selector), from / width, (from + length) / width);
  const track = (...parts) => el("span.track", parts, titled("Deadline", span("i.mark.limit", deadline, 0)));
  const bar = (call, more = "") =>
    titled(call.stage, span(`i.fill.${hue(pipeline, call.stage)}${more}`, start(call), call.elapsed_ms));
  const slowestFirst = calls.toSorted((one, other) => other.elapsed_ms - one.elapsed_ms);
  const overlaps = (one, other) =>
    Math.min(start(one) + one.elapsed_ms, start(other) + other.elapsed_ms) - Math.max(start(one), start(other)) > 1;
  // A call beside a longer one is drawn over half of it.
  const stages = slowestFirst.filter((call) => call.stage !== "entry" && call.charged !== false);
  const bars = stages.map((call, at) =>
    bar(call, stages.slice(0, at).some((other) => overlaps(call, other)) ? ".half" : ""),
  );
  const notable = slowestFirst.toSorted((one, other) => (one.outcome === "ok") - (other.outcome === "ok"));
  const shown = new Set(notable.slice(0, MOST_CALLS_SHOWN));

  function details(call) {
    const allowance = titled("Allowance", span("i.allowance", start(call), call.allowance_ms));
    const queue = call.queue_ms >= 1 && titled("Queue", span("i.fill.hue-none", start(call), call.queue_ms));
    const hasToken = call.first_token_ms != null;
    const token = hasToken && titled("First token", span("i.mark.token", start(call) + call.first_token_ms, 0));
    const facts = [
      `allowed ${ms(call.allowance_ms)}`,
      call.priority && call.priority !== "normal" && `${call.priority} priority`,
      call.queue_ms >= 1 && `queued ${ms(call.queue_ms)}`,
      hasToken && `first token after ${ms(call.first_token_ms)}`,
      call.first_text_ms != null && `first text passed after ${ms(call.first_text_ms)}`,
      call.check_of && `a check of ${call.check_of}${call.charged === false ? ", after its first text" : ""}`,
      call.tokens != null && `${call.tokens} tokens`,
      call.ms_per_token != null && `${ms(call.ms_per_token)} a token`,
      call.protocol && `over ${PROTOCOLS[call.protocol]}`,
      call.grpc_status ? call.grpc_status !== "OK" && call.grpc_status : call.status !== 200 && `status ${call.status}`,
      call.error?.replaceAll("_", " "),
    ];
    const attempts = call.attempts.length > 1 ? call.attempts : [];
    return [
      row(call.stage, track(allowance, bar(call), queue, token), call.elapsed_ms, el(`span.${level(call)}`, call.outcome)),
      attempts.map((attempt) => {
        const line = span(`i.fill.thin.${hue(pipeline, call.stage)}`, start(call) + attempt.start_ms, attempt.elapsed_ms);
        const name = titled(attempt.replica, el("span.inset", `${attempt.role}: ${attempt.upstream}`));
        const ending = (attempt.error ?? String(attempt.status ?? "")).replaceAll("_", " ");
        return row(name, el("span.track.bare", line), attempt.elapsed_ms, ending, ".muted");
      }),
      el("p.note", facts.filter(Boolean).join(", "), call.decisions.map(decision)),
    ];
  }

  function header() {
    const traces = [...new Set(calls.map((call) => call.trace_id).filter(Boolean))];
    const facts = [
      `${first.pipeline}, ${new Date(began).toLocaleTimeString()}`,
      first.tenant && `for ${first.tenant}`,
      isAlone ? "a call with no run" : `had ${ms(deadline)}`,
      run && `${ms(run.application_ms)} in the application`,
      (run?.calls ?? calls.length) > shown.size &&
        `${counted(run?.calls ?? calls.length, "call")}, of which the degraded and the slowest are shown`,
    ];
    const link = el("a", el("code", readable(first.budget_id)));
    link.href = `#${new URLSearchParams({ pipeline: first.pipeline, id: first.budget_id })}`;
    const ids = [el("div", "id", link), traces.slice(0, 3).map((id) => el("div", "trace ", el("code", id)))];
    return el("p.note", facts.filter(Boolean).join(", "), ids);
  }

  let ending = el("span.muted", "under way");
  if (run) ending = el(`span.${run.on_time ? RESULTS[run.result] : "bad"}`, run.on_time ? run.result : `late, ${run.result}`);
  if (isAlone) ending = el(`span.${level(first)}`, first.outcome);
  const id = titled(first.budget_id, el("code", readable(first.budget_id).replace(/^gw-[\da-f-]{20,}-/, "gw-…")));
  const element = el("details.run", el("summary", row(id, track(calls.filter((call) => call.stage === "entry").map((call) => bar(call)), bars), elapsed, ending)));
  const fill = () => element.append(el("div.calls", header(), ordered.filter((call) => shown.has(call)).map(details)));
  element.addEventListener("toggle", fill, { once: true });
  return element;
}

/** An invisible character could make one id look like another. */
function readable(id) {
  return id.replace(/[\p{Cc}\p{Cf}]/gu, (character) => `\\u${character.codePointAt(0).toString(16).padStart(4, "0")}`);
}

function row(name, track, elapsed, ending, more = "") {
  return el(`span.row${more}`, el("span.name", name), track, el("span.number", ms(elapsed)), el("span.name", ending));
}

function decision({ action, reason }) {
  return el("div", el("b", action.replaceAll("_", " ")), `: ${reason}`);
}
