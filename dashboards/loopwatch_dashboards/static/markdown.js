// Copies an alert as Markdown. navigator.clipboard exists only on https and localhost; the copy command works anywhere.
"use strict";

addEventListener("click", (event) => {
  const button = event.target.closest("[data-markdown]");
  if (!button) return;
  const field = Object.assign(document.createElement("textarea"), {
    className: "hidden",
    readOnly: true,
    value: button.dataset.markdown,
  });
  button.after(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  button.focus();
  button.textContent = isCopied ? "Copied" : "The browser refused to copy";
  setTimeout(() => (button.textContent = "Copy as Markdown"), 3000);
});
