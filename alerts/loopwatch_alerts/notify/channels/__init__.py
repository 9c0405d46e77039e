"""Where alerts go. To add a channel, write a file like `slack.py`, and list its settings in `settings.py`.

Settings are also read where the server's libraries are not installed, so a channel imports those when it is built.
"""
