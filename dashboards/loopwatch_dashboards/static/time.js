// Times in the reader's zone, on the page and in the range picker. The server writes UTC.
"use strict";

{
  const pad = (number, digits = 2) => String(number).padStart(digits, "0");
  const date = (at) => `${at.getFullYear()}-${pad(at.getMonth() + 1)}-${pad(at.getDate())}`;
  const minute = (at) => `${pad(at.getHours())}:${pad(at.getMinutes())}`;
  const second = (at) => `${minute(at)}:${pad(at.getSeconds())}`;
  const days = new Intl.DateTimeFormat("en-US", { month: "short", day: "2-digit" });
  const zones = new Intl.DateTimeFormat("en-US", { timeZoneName: "short" });
  const zone = (at) => zones.formatToParts(at).find((part) => part.type === "timeZoneName").value;
  // The same forms as in web/formats.py.
  const forms = {
    full: (at) => `${date(at)} ${second(at)}`,
    exact: (at) => `${date(at)} ${second(at)}.${pad(at.getMilliseconds(), 3)}`,
    day: (at) => days.format(at),
    minute,
    second,
  };
  const inFull = (at) => `${forms.full(at)} ${zone(at)}`;
  const inField = (time) => time && forms.full(new Date(time)).replace(" ", "T");

  function localise() {
    for (const element of document.querySelectorAll(":is(time[datetime], title[data-at], input[data-at]):not([data-local])")) {
      const { form, tip, zoned, at: given } = element.dataset;
      const at = new Date(element.dateTime ?? given);
      element.dataset.local = "";
      if (element.matches("input")) {
        Object.assign(element, { type: "datetime-local", step: 1, defaultValue: element.defaultValue && inField(given) });
        element.closest("label").querySelector("span").textContent = zone(at);
      } else if (tip) element.textContent = `${inFull(at)}: ${tip}`;
      else if (form) element.textContent = forms[form](at) + (zoned === undefined ? "" : ` ${zone(at)}`);
      else element.title = inFull(at);
    }
  }

  addEventListener("DOMContentLoaded", () => {
    localise();
    new MutationObserver(localise).observe(document.body, { childList: true, subtree: true });
  });

  // The picker opens on the range that is shown. Closing it discards changes that were not applied.
  addEventListener("toggle", ({ target }) => {
    if (!target.matches(".picker")) return;
    for (const field of target.querySelectorAll("input")) {
      field.value = target.open ? inField(field.dataset.at) : field.defaultValue;
      field.setCustomValidity("");
    }
  }, true);

  addEventListener("input", ({ target }) => {
    if (!target.closest(".picker")) return;
    const { from, to } = target.form.elements;
    to.setCustomValidity(new Date(from.value) >= new Date(to.value) ? "The end must be after the start." : "");
  });

  addEventListener("formdata", ({ target, formData }) => {
    for (const field of target.querySelectorAll(".picker input")) {
      if (!field.value) continue;
      // A field that wasn't changed keeps its exact instant: its milliseconds, and its offset at a DST change.
      const isUnchanged = +new Date(field.value) === +new Date(inField(field.dataset.at));
      formData.set(field.name, isUnchanged ? field.dataset.at : new Date(field.value).toISOString().replace(".000", ""));
      if (field.name === "from") formData.delete("range");
    }
  }, true);
}
