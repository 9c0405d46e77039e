"""Where alerts go. To add a channel, write a class like `Slack` and name it in `settings` and `building`."""
