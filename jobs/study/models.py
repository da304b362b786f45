"""Keep a study's models between its commands, with the weights of only one in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from jobs.options import Loading, held_model
from jobs.study.tasks import Task
from store import InputError

if TYPE_CHECKING:
    from sbtrace import Model


class Models:
    """The models that have been found so far. `held` is the one that may have its weights."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, Loading], Model] = {}
        self.held: tuple[str, Loading] | None = None

    def find(self, name: str, loading: Loading) -> "Model":
        """Read a model's config and tokenizer, once."""
        if (name, loading) not in self._found:
            self._found[name, loading] = loading.load(name)
        return self._found[name, loading]

    @contextmanager
    def holding(self, task: Task) -> Iterator[None]:
        """Hand a task's command its model, after freeing the weights of any other."""
        if task.loads is None:
            yield
            return
        model = self.find(*task.loads)
        if self.held != task.loads:
            self.release()
        self.held = task.loads
        token = held_model.set((*task.loads, model))
        try:
            yield
        except Exception as error:
            if not isinstance(error, InputError):
                self.release()  # It may have broken off with the model half changed.
            raise
        finally:
            held_model.reset(token)

    def release(self) -> None:
        if self.held and self._found[self.held].backend.loaded:
            self._found[self.held].unload()
        self.held = None
