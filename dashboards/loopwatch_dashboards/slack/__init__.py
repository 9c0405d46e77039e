"""The buttons of the Slack app. Like the pages, they call `actions`."""
