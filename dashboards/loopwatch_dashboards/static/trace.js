// The trace page works without this script. It adds a span panel that needs no reload.
"use strict";

const narrow = matchMedia("(max-width: 1080px)");
const panel = document.getElementById("details");
const currentRow = () => document.querySelector(".row[aria-current]");

// Where there is no room beside the waterfall, the panel follows its row.
function placePanel() {
  if (narrow.matches && currentRow()) currentRow().after(panel);
  else if (panel.closest(".waterfall")) document.querySelector(".explorer").append(panel);
}

function scrollToRow(block) {
  (currentRow() ?? panel).scrollIntoView({ block: narrow.matches ? "start" : block });
}

let wantedSpan;
async function showSpan(link) {
  const spanId = (wantedSpan = link.dataset.span);
  const url = new URL(location);
  url.searchParams.set("span", spanId);
  url.hash = "";
  const row = link.matches(".row") ? link : document.querySelector(`.row[data-span="${CSS.escape(spanId)}"]`);
  const address = `/traces/${document.querySelector("main").dataset.trace}/spans/${spanId}${url.search}`;
  const page = row && (await fetchPage(address).catch(() => null));
  if (spanId !== wantedSpan) return;
  if (!page) return location.assign(url);
  panel.replaceChildren(...page.body.childNodes);
  panel.scrollTop = 0;
  history.replaceState(null, "", url);
  currentRow()?.removeAttribute("aria-current");
  row.setAttribute("aria-current", "true");
  for (let fold = row.closest("details"); fold; fold = fold.parentElement.closest("details")) fold.open = true;
  placePanel();
  scrollToRow("nearest");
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

// A long fold's rows are not in the page. Fetch the page with that fold expanded, and copy them from there.
addEventListener("toggle", async ({ target: fold }) => {
  const link = fold.open && fold.querySelector(":scope > .unsent");
  const page = link && (await fetchPage(link.href).catch(() => null));
  const row = page ? page.querySelector(".repeats .row[aria-current]") : null;
  if (!row) return;
  row.removeAttribute("aria-current");
  link.replaceWith(...row.closest(".repeats").querySelectorAll(":scope > div"));
}, true);

narrow.addEventListener("change", placePanel);
placePanel();
if (document.querySelector("main[data-chosen]")) {
  const place = (currentRow() ?? panel).getBoundingClientRect();
  if (narrow.matches || place.bottom > innerHeight * 0.75) scrollToRow("center");
} else if (document.querySelector("main[data-stuck]") && currentRow()?.getBoundingClientRect().bottom > innerHeight) {
  scrollToRow("center");
}
