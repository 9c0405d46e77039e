"""Why a query or an action was refused. The message is for the person who asked."""


class NotFound(Exception):
    """The requested object doesn't exist. The API answers 404."""


class Invalid(Exception):
    """The request can't be carried out as given. The API answers 400."""


class Outdated(Invalid):
    """The action was asked for from an old view, and would overwrite what has happened since. The API answers 409."""
