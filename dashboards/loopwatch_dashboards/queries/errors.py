"""Why a query or an action was refused. The message is for the person who asked."""


class NotFound(Exception):
    pass


class Invalid(Exception):
    pass
