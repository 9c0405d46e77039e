"""The routes, one module for each page. A route parses its request, calls a query or an action, and renders."""
