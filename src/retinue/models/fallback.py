"""A list of models, of which each stands in when the one before has failed."""

from retinue.errors import ContextOverflow, ModelError
from retinue.messages import Reply
from retinue.models.base import Model, ModelRequest, Sink
from retinue.models.failures import with_status


class Fallback(Model):
    """A model that tries several in order, until one replies."""

    def __init__(self, first: Model, *others: Model) -> None:
        self.models = (first, *others)
        self.name = first.name
        self.at_vendor = first.at_vendor
        self.window = first.window
        self.is_steered = any(model.is_steered for model in self.models)
        self.searches = all(model.searches for model in self.models)

    async def find_window(self) -> int | None:
        return await self.models[0].find_window()

    async def reply(self, request: ModelRequest, sink: Sink) -> Reply:
        failures = []
        for model in self.models:
            try:
                return await model.reply(request, sink)
            except ContextOverflow:
                raise
            except ModelError as error:
                failures.append(error)
                sink.retrying(str(error), 0)
        # If one model may yet answer, so may the list.
        last = ([failure for failure in failures if failure.retryable] or failures)[-1]
        told = " Then ".join(map(str, failures))
        raise with_status(ModelError(told, retryable=last.retryable), last.status)
