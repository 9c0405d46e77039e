// Every page works without this script. It adds the theme switch, refreshing, a kept place, and a span panel that needs no reload.
"use strict";

const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function toggleTheme() {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
}

async function fetchPage(address) {
  const response = await fetch(address);
  if (!response.ok || response.redirected) throw new Error(`HTTP ${response.status}`);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

async function refresh() {
  const main = document.querySelector("main");
  // Swapping the page would take away the reader's focus or selection.
  const isInUse = () => main.contains(document.activeElement) || main.querySelector(".menu[open]") || !getSelection().isCollapsed;
  if (!document.hidden && !isInUse()) {
    const page = await fetchPage(location.href).catch(() => null);
    if (page && !isInUse()) {
      main.replaceWith(page.querySelector("main"));
      document.title = page.title;
    }
  }
  scheduleRefresh();
}

function scheduleRefresh() {
  const seconds = document.querySelector("main").dataset.refresh;
  if (seconds) setTimeout(refresh, seconds * 1000);
}

function reveal(spanId) {
  const panel = document.getElementById("details");
  const row = document.querySelector(`.row[data-span="${CSS.escape(spanId)}"]`);
  document.querySelector(".row[aria-current]")?.removeAttribute("aria-current");
  if (!row) return;
  row.setAttribute("aria-current", "true");
  for (let fold = row.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  const isNarrow = matchMedia("(max-width: 1080px)").matches;
  if (isNarrow) row.after(panel);
  else if (panel.closest(".waterfall")) document.querySelector(".explorer").append(panel);
  row.scrollIntoView({ block: isNarrow ? "start" : "nearest" });
}

let wantedSpan;
async function showSpan(link) {
  const spanId = (wantedSpan = link.dataset.span);
  const address = `/traces/${document.querySelector("main").dataset.trace}/spans/${spanId}`;
  const page = await fetchPage(address).catch(() => null);
  if (spanId !== wantedSpan) return;
  if (!page) return location.assign(link.getAttribute("href"));
  const panel = document.getElementById("details");
  panel.replaceChildren(...page.body.childNodes);
  panel.scrollTop = 0;
  const url = new URL(location);
  url.searchParams.set("span", spanId);
  history.replaceState(null, "", url);
  reveal(spanId);
}

addEventListener("click", (event) => {
  if (event.target.closest("[data-theme-toggle]")) toggleTheme();
  const link = event.target.closest("main[data-trace] [data-span]");
  if (link && !event.metaKey && !event.ctrlKey && !event.shiftKey) {
    event.preventDefault();
    showSpan(link);
  }
});

addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step || !event.target.matches(".row")) return;
  const rows = [...document.querySelectorAll("a.row, summary.row")].filter((row) => row.checkVisibility());
  const next = rows[rows.indexOf(event.target) + step];
  event.preventDefault();
  next?.focus();
  if (next?.dataset.span) showSpan(next);
});

addEventListener("change", (event) => {
  if (event.target.matches("[data-filters] :is(select, [type=checkbox])")) event.target.form.requestSubmit();
});

// The page that an action leads back to opens where the reader was. With no script, it opens at the row's anchor.
addEventListener("submit", (event) => {
  if (!event.target.matches("[data-keeps-place]")) return;
  const back = event.target.elements.back;
  back.value = back.value.split("#")[0];
  sessionStorage.place = JSON.stringify({ path: location.pathname, top: scrollY });
});

function returnToPlace() {
  const place = JSON.parse(sessionStorage.place ?? "null");
  sessionStorage.removeItem("place");
  if (place?.path === location.pathname) scrollTo(0, place.top);
}

// Empty filters stay out of the URL.
addEventListener("formdata", (event) => {
  if (!event.target.matches("[data-filters]")) return;
  for (const [name, value] of [...event.formData]) if (!value) event.formData.delete(name);
}, true);

addEventListener("DOMContentLoaded", () => {
  scheduleRefresh();
  returnToPlace();
  const chosen = document.querySelector("main[data-chosen] .row[aria-current]");
  if (chosen) reveal(chosen.dataset.span);
});
