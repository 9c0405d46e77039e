// Copies the text of the element that a button names. navigator.clipboard exists only on https and localhost, while the
// copy command works anywhere.
"use strict";

addEventListener("click", (event) => {
  const button = event.target.closest("[data-copy]");
  if (!button) return;
  const value = document.getElementById(button.dataset.copy).textContent;
  const field = Object.assign(document.createElement("textarea"), { className: "hidden", readOnly: true, value });
  button.after(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  button.focus();
  button.dataset.label ??= button.textContent;
  button.textContent = isCopied ? "Copied" : "The browser refused to copy";
  setTimeout(() => (button.textContent = button.dataset.label), 3000);
});
