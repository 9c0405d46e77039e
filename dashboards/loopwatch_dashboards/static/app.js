// Every page works without this script. It adds the theme switch, instant filters and scroll restoration.
"use strict";

const SECOND_TAP_MS = 700;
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

addEventListener("click", (event) => {
  if (event.target.closest("[data-theme-toggle]")) toggleTheme();
});

addEventListener("change", (event) => {
  if (event.target.matches("[data-filters] :is(select, [type=checkbox])")) event.target.form.requestSubmit();
});

// After an action, restore the reader's scroll position. Without this script, the page opens at the row's anchor.
addEventListener("submit", (event) => {
  if (!event.target.matches("[data-keeps-place]")) return;
  const back = event.target.elements.back;
  back.value = back.value.split("#")[0];
  const rowHeight = event.target.closest("li")?.offsetHeight;
  sessionStorage.place = JSON.stringify({ path: location.pathname, top: scrollY, rowHeight });
});

function restoreScroll() {
  const place = JSON.parse(sessionStorage.place ?? "null");
  sessionStorage.removeItem("place");
  if (place?.path !== location.pathname) return;
  if (place.rowHeight) root.style.setProperty("--acted-height", `${place.rowHeight}px`);
  scrollTo(0, place.top);
}

// The second tap of a double tap would land on whatever the action has moved under the finger.
function ignoreSecondTap() {
  root.classList.add("settling");
  addEventListener("DOMContentLoaded", () => setTimeout(() => root.classList.remove("settling"), SECOND_TAP_MS));
}

if (sessionStorage.place) ignoreSecondTap();

// The back button restores the form's last values, which no longer match the cached page's rows.
addEventListener("pageshow", (event) => {
  if (event.persisted) for (const form of document.querySelectorAll("[data-filters]")) form.reset();
});

// Empty filters stay out of the URL.
addEventListener("formdata", (event) => {
  if (!event.target.matches("[data-filters]")) return;
  for (const [name, value] of [...event.formData]) if (!value) event.formData.delete(name);
}, true);

addEventListener("DOMContentLoaded", () => {
  restoreScroll();
});
