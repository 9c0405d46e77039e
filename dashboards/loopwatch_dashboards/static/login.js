// A link's #fragment never reaches the server. The login form carries it, and a redirect then keeps it.
"use strict";

addEventListener("DOMContentLoaded", () => {
  const form = document.querySelector("form.login");
  if (form) form.setAttribute("action", `/login${location.hash}`);
});
