// Polls the admin port and keeps the page current. What is shown is also in the address, so it can be shared.

import { el, show } from "./dom.js";
import * as overview from "./overview.js";
import { diagnosis } from "./diagnosis.js";
import { waterfall } from "./waterfall.js";

const EVERY_MS = 2000;
const PATIENCE_MS = 5000;

const [picker, search, pause, controls, runs] = ["pipeline", "search", "pause", "controls", "runs"].map((id) =>
  document.getElementById(id),
);
let wanted = new URLSearchParams(location.hash.slice(1));
let isPaused = false;
let latestRequest = 0;
let listedFor = null;
let timer;

async function get(address) {
  const response = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}

function showRuns(data, pipelines, query) {
  // A list that moved on would take away the run that somebody is reading.
  const isHeld = listedFor === query && runs.querySelector("details[open], summary:focus-visible") !== null;
  const usual = controls.order.value === "slowest" ? "the slowest of the last 15 minutes" : "the newest first";
  show("runs-note", isHeld ? "held while you read one" : search.value.trim() ? "in all pipelines" : usual);
  if (isHeld) return;
  const elements = data.waterfalls.map((each) => waterfall(each, pipelines));
  const none = search.value.trim() ? "No recent run has that id. Older ones are in the log." : "Nothing yet.";
  if (elements.length === 1 && search.value.trim() && listedFor !== query) elements[0].open = true;
  show("runs", elements.length ? elements : el("p.muted", none));
  listedFor = query;
}

function notices({ plan, store }) {
  return [
    plan.error && el("span.bad", el("strong", "The edited plan was not applied."), ` ${plan.error}`),
    store && store.state !== "up" && el("span.warn", el("strong", `The store is ${store.state}.`), " This gateway goes on alone."),
  ];
}

function showAll(status, name, data, query) {
  const names = Object.keys(status.pipelines);
  if (String(names) !== String([...picker.options].map((option) => option.value))) {
    picker.replaceChildren(...names.map((each) => new Option(each, each)));
  }
  picker.value = name;
  const pipeline = status.pipelines[name];
  show("notices", notices(status));
  show("diagnosis", diagnosis(pipeline, status.upstreams, data));
  show("tiles", overview.tiles(pipeline, data));
  show("window", `the last ${data.window_s / 60} minutes, or ${data.most_samples.toLocaleString("en-US")} calls`);
  show("stages", overview.stages(pipeline, data));
  document.getElementById("tenant-section").hidden = !data.tenants.length;
  show("tenants", overview.tenants(pipeline, data));
  show("time", overview.time(pipeline, data));
  show("pools", overview.pools(pipeline, status));
  show("upstreams", overview.upstreams(pipeline, status.upstreams));
  showRuns(data, status.pipelines, query);
}

async function load() {
  const status = await get("status");
  const names = Object.keys(status.pipelines);
  const name = names.includes(wanted.get("pipeline")) ? wanted.get("pipeline") : names[0];
  const query = String(new URLSearchParams({ pipeline: name, order: controls.order.value, search: search.value.trim() }));
  const data = await get(`page/data?${query}`);
  // An address with only an id shows the pipeline that has it.
  const home = search.value && !wanted.has("pipeline") && data.waterfalls[0]?.calls[0].pipeline;
  if (!home || home === name) return [status, name, data, query];
  wanted.set("pipeline", home);
  return load();
}

async function refresh() {
  clearTimeout(timer);
  const request = ++latestRequest;
  const loaded = await load().catch(() => null);
  if (request !== latestRequest) return;
  if (!isPaused && !document.hidden) timer = setTimeout(refresh, EVERY_MS);
  document.body.classList.toggle("stale", !loaded);
  if (!loaded) return show("state", el("span.bad", "The gateway does not answer. These figures are old."));
  const { store } = loaded[0];
  const live = store?.state === "up" && store.gateways > 1 ? `Live: the calls to one of ${store.gateways} gateways` : "Live";
  show("state", loaded[0].ready ? el("span.muted", isPaused ? "Paused" : live) : el("span.bad", "Stopping"));
  showAll(...loaded);
}

function readAddress() {
  wanted = new URLSearchParams(location.hash.slice(1));
  search.value = wanted.get("id") ?? "";
  controls.order.value = wanted.get("order") ?? "slowest";
  refresh();
}

function writeAddress() {
  wanted = new URLSearchParams({ pipeline: picker.value, order: controls.order.value });
  if (search.value.trim()) wanted.set("id", search.value.trim());
  history.replaceState(null, "", `#${wanted}`);
  refresh();
}

picker.addEventListener("change", writeAddress);
controls.addEventListener("input", (event) => {
  if (event.target !== search) search.value = "";
  writeAddress();
});
controls.addEventListener("submit", (event) => event.preventDefault());
pause.addEventListener("click", () => {
  isPaused = !isPaused;
  pause.textContent = isPaused ? "Resume" : "Pause";
  refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || isPaused || refresh());
addEventListener("hashchange", readAddress);
readAddress();
