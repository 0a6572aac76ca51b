"""What a stage needs, with a dictionary for the control state and a list for each topic."""

from infra.keys import Keys
from processors.stages.base import Context


class Controls(dict):
    def put(self, *messages):
        self.update({message.subject: message for message in messages})

    def all(self, kind=None):
        return [message for message in self.values() if kind in (None, message.subject[0])]


def context(config, store=None, control=None, read=lambda topic: [], **more):
    return Context(config, Keys(config), store, Controls() if control is None else control, read, **more)
