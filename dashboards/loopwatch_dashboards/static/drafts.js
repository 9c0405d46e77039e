// Keeps what is typed into a data-draft field until it is saved: through a refresh, a reload and a refusal.
"use strict";

const draftKey = (field) => `draft ${location.pathname} ${field.name}`;

function restoreDrafts() {
  for (const field of document.querySelectorAll("[data-draft]")) field.value = sessionStorage[draftKey(field)] ?? "";
}

addEventListener("input", (event) => {
  if (!event.target.matches("[data-draft]")) return;
  sessionStorage[draftKey(event.target)] = event.target.value;
  sessionStorage.removeItem("sentDraft");
});

addEventListener("submit", (event) => {
  const field = event.target.querySelector("[data-draft]");
  if (field) sessionStorage.sentDraft = draftKey(field);
});

addEventListener("DOMContentLoaded", () => {
  // The server answers a form with a redirect only if it took it.
  if (sessionStorage.sentDraft && performance.getEntriesByType("navigation")[0].redirectCount) {
    sessionStorage.removeItem(sessionStorage.sentDraft);
  }
  if (document.querySelector("[data-draft]")) sessionStorage.removeItem("sentDraft");
  restoreDrafts();
});
