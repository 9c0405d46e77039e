// Keeps a page with data-refresh up to date, and says so when it can't.
"use strict";

{
  const FETCH_TIMEOUT_MS = 15_000;
  const UNDO_OFFER_MS = 30_000;
  let updated = new Date();
  let failure = "";

  // Swapping the page would take away the reader's focus or selection.
  function reasonToWait() {
    const main = document.querySelector("main");
    if (main.matches("[data-placeholder]")) return "";
    if (!getSelection().isCollapsed) return "text is selected";
    if (main.querySelector("details[open]:is(.menu, .earlier)")) return "a menu is open";
    if (!main.contains(document.activeElement)) return "";
    return document.activeElement.closest("[data-filters]") ? "a filter has focus" : "a control has focus";
  }

  function showNotice() {
    const notice = document.getElementById("freshness");
    const reason = document.querySelector("main").dataset.refresh && reasonToWait();
    const trouble = failure || (reason && `Refresh is paused while ${reason}.`);
    const text = trouble ? `${trouble} This page is from ${updated.toLocaleTimeString("en-GB")}.` : "";
    if (notice.textContent !== text) notice.textContent = text;
    notice.className = failure ? "notice bad" : "notice";
  }

  // These parameters hold the notice of an action in its list, which a live page should not keep for ever.
  function forgetAction() {
    const address = new URL(location.href);
    if (!address.searchParams.has("acted") || performance.now() < UNDO_OFFER_MS) return;
    for (const name of ["acted", "row", "seen"]) address.searchParams.delete(name);
    history.replaceState(null, "", address);
  }

  async function fetchAgain() {
    forgetAction();
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(FETCH_TIMEOUT_MS) });
      const text = await response.text();
      if (response.redirected) failure = "You are logged out. Reload to log in.";
      else failure = response.ok ? "" : `The server can't answer (HTTP ${response.status}). Trying again.`;
      return failure ? null : new DOMParser().parseFromString(text, "text/html");
    } catch {
      failure = "The server can't be reached. Trying again.";
      return null;
    }
  }

  function replacePage(page) {
    const tables = () => [...document.querySelectorAll("main .scroll")];
    const name = (table) => table.querySelector("thead")?.textContent;
    const scrollPositions = new Map(tables().map((table) => [name(table), table.scrollLeft]));
    document.querySelector("main").replaceWith(page.querySelector("main"));
    for (const table of tables()) table.scrollLeft = scrollPositions.get(name(table)) ?? 0;
    restoreDrafts();
    document.title = page.title;
    updated = new Date();
  }

  async function refresh() {
    // A paused page still fetches, so that it notices when the server is down.
    const page = document.hidden ? null : await fetchAgain();
    // The welcome page is not replaced by itself, which would reset the reader's selection.
    if (page?.querySelector("main[data-placeholder]") && document.querySelector("main[data-placeholder]")) updated = new Date();
    else if (page && !reasonToWait()) replacePage(page);
    showNotice();
    schedule();
  }

  function schedule() {
    const seconds = document.querySelector("main").dataset.refresh;
    if (seconds) setTimeout(refresh, seconds * 1000);
  }

  addEventListener("DOMContentLoaded", () => {
    schedule();
    for (const change of ["selectionchange", "focusin", "focusout", "toggle"]) document.addEventListener(change, showNotice, true);
  });
}
