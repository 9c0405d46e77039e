// The trace page works without this script. It adds a span panel that needs no reload.
"use strict";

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

const chosen = document.querySelector("main[data-chosen] .row[aria-current]");
if (chosen) reveal(chosen.dataset.span);
