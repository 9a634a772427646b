// The pages work without this. It adds live updates, keys, chart readouts and the theme.
"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const THEMES = ["auto", "light", "dark"];
const POLL_MILLISECONDS = 2000;

// Set before the page is drawn, so that it does not flash.
document.documentElement.dataset.theme = stored("theme") ?? "auto";

function stored(key, value) {
  try {
    if (value) localStorage.setItem(key, value);
    return localStorage.getItem(key);
  } catch {
    return null; // storage is turned off
  }
}

function setUpTheme() {
  const button = document.getElementById("theme");
  const root = document.documentElement.dataset;
  const label = () => (button.textContent = `Theme: ${root.theme}`);
  button.hidden = false;
  button.onclick = () => {
    root.theme = THEMES[(THEMES.indexOf(root.theme) + 1) % THEMES.length];
    stored("theme", root.theme);
    label();
  };
  label();
}

// Live updates

const fetched = new Map();

async function poll() {
  const waiting = document.body.dataset.page === "indexing";
  const busy = document.hidden || !getSelection().isCollapsed;
  let soon = waiting;
  try {
    if (waiting || !busy) soon = await refresh(waiting);
    document.getElementById("offline").hidden = true;
  } catch {
    document.getElementById("offline").hidden = soon = false;
  }
  setTimeout(poll, soon ? 0 : POLL_MILLISECONDS);
}

/** Returns whether there is more to come at once. */
async function refresh(waiting) {
  const headers = waiting ? {} : { "X-Stamp": document.body.dataset.stamp };
  const response = await fetch(location.href, { headers, cache: "no-store" });
  if (waiting && response.status !== 202) return location.reload();
  if (response.status !== 200 && response.status !== 202) return false;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (response.status === 202) {
    if (waiting) document.querySelector("main").replaceWith(page.querySelector("main"));
    return true;
  }
  document.body.dataset.stamp = page.body.dataset.stamp;
  for (const region of all("[data-live]", page)) replace(region);
  decorate();
  return false;
}

function replace(region) {
  const old = document.getElementById(region.id);
  if (!old || fetched.get(region.id) === region.outerHTML) return;
  fetched.set(region.id, region.outerHTML);
  // A row's link holds its place in the list, which new rollouts shift.
  const address = (element) => element.getAttribute("href")?.replace(/&at=\d+$/, "");
  const name = (element) => element.id || address(element) || element.parentNode.id;
  const focused = old.contains(document.activeElement) && name(document.activeElement);
  const read = focused && document.activeElement.dataset.at;
  const open = all("details[open]", old).map(name);
  for (const details of all("details[id]", region)) details.open = open.includes(details.id);
  old.replaceWith(region);
  const again = focused && all("a, summary, [tabindex]", region).find((e) => name(e) === focused);
  if (again) again.focus({ preventScroll: true });
  if (again && read) readChart(again, () => Number(read));
}

// What the server cannot know: the reader's time zone, and where the searched words are

function decorate() {
  const format = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
  for (const time of all("time")) {
    const date = new Date(time.dateTime);
    if (!isNaN(date)) time.textContent = date.toLocaleString([], format);
  }
  const holder = document.querySelector("[data-sought]");
  const words = holder?.dataset.sought.match(/[\p{L}\p{N}]+/gu);
  if (!words || !CSS.highlights) return;
  const pattern = new RegExp(words.join("[^\\p{L}\\p{N}]*"), "giu");
  const found = new Highlight();
  for (const { firstChild: text } of all(".text", holder)) {
    for (const match of text?.data?.matchAll(pattern) ?? []) {
      const range = new Range();
      range.setStart(text, match.index);
      range.setEnd(text, match.index + match[0].length);
      found.add(range);
      unfold(text.parentNode);
    }
  }
  CSS.highlights.set("sought", found);
}

function unfold(element) {
  const details = element.closest("details");
  if (!details) return;
  details.open = true;
  unfold(details.parentNode);
}

// Charts and tokens

function readChart(plot, at) {
  const points = JSON.parse(plot.dataset.points);
  plot.dataset.at = at = Math.max(0, Math.min(points.length - 1, at(points)));
  const [x, y, step, label] = points[at];
  const cursor = plot.querySelector(".cursor");
  cursor.setAttribute("cx", `${x}%`);
  cursor.setAttribute("cy", `${y}%`);
  cursor.setAttribute("r", 5);
  const output = plot.parentNode.querySelector("output");
  output.dataset.last ??= output.lastElementChild.textContent;
  output.firstElementChild.textContent = `step ${step}`;
  output.lastElementChild.textContent = label;
  plot.dataset.step = step;
}

function leaveChart({ target: plot }) {
  const output = plot.matches?.(".plot") && plot.parentNode.querySelector("output[data-last]");
  if (!output) return;
  output.firstElementChild.textContent = "";
  output.lastElementChild.textContent = output.dataset.last;
  plot.querySelector(".cursor").setAttribute("r", 0);
}

function openStep({ dataset }) {
  if (dataset.link && dataset.step) location.href = `${dataset.link}&step=${dataset.step}`;
}

function readToken(token) {
  if (!token) return;
  document.querySelector(".stream .current")?.classList.remove("current");
  token.classList.add("current");
  const output = document.querySelector(".tokens output");
  output.textContent = `${JSON.stringify(token.textContent)}: ${token.title}`;
}

function onPointer({ target, clientX }) {
  const plot = target.closest?.(".plot");
  if (!plot) return readToken(target.closest?.(".stream i"));
  const box = plot.getBoundingClientRect();
  const away = ([x]) => Math.abs(x - (100 * (clientX - box.left)) / box.width);
  readChart(plot, (points) => points.map(away).indexOf(Math.min(...points.map(away))));
}

// Keys

/** Returns whether the key was ours. */
function onKey({ key, target }) {
  const sideways = { ArrowLeft: -1, ArrowRight: 1 }[key];
  if (target.matches(".plot") && sideways) {
    const { at } = target.dataset;
    readChart(target, (points) => (at ? Number(at) + sideways : points.length));
  } else if (target.matches(".plot") && key === "Enter") {
    openStep(target);
  } else if (target.matches(".stream") && sideways) {
    const tokens = all("i", target);
    const at = tokens.findIndex((token) => token.matches(".current"));
    const token = at < 0 ? target.querySelector(".sampled i") : tokens[at + sideways];
    readToken(token);
    token?.scrollIntoView({ block: "nearest" });
  } else if (target.matches("input, select")) {
    if (key === "Escape") target.blur();
    else return false;
  } else {
    return shortcut(key, target);
  }
  return true;
}

function shortcut(key, target) {
  const bound = all("[data-key]").find((element) => element.dataset.key === key);
  const move = { j: 1, k: -1 }[key];
  if (bound) {
    bound.matches("input") ? bound.focus() : bound.click();
  } else if (move) {
    const rows = all("[data-row]");
    rows[Math.max(0, rows.indexOf(target) + move)]?.focus();
  }
  return Boolean(bound || move);
}

addEventListener("keydown", (event) => {
  if (!event.ctrlKey && !event.metaKey && !event.altKey && onKey(event)) event.preventDefault();
});
addEventListener("pointermove", onPointer);
addEventListener("pointerleave", leaveChart, true);
addEventListener("focusout", leaveChart);
addEventListener("click", ({ target }) => target.closest?.(".plot") && openStep(target.closest(".plot")));

// A step belongs to the run that it was chosen for.
addEventListener("change", ({ target }) => offer(target.form?.elements[target.dataset.resets], false));

function offer(field, offered) {
  if (field) field.disabled = field.closest("label").hidden = !offered;
}

// The back button may restore a page with edited fields that do not match its results.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  for (const form of document.forms) form.reset();
  for (const field of all("select:disabled")) offer(field, true);
});

// Empty fields stay out of the link.
addEventListener("formdata", ({ formData }) => {
  for (const [key, value] of [...formData]) if (!value) formData.delete(key);
}, true);

addEventListener("DOMContentLoaded", () => {
  setUpTheme();
  for (const region of all("[data-live]")) fetched.set(region.id, region.outerHTML);
  decorate();
  const { page, stamp } = document.body.dataset;
  if (page === "indexing" || stamp) setTimeout(poll, stamp ? POLL_MILLISECONDS : 0);
});
