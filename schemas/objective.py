"""The numbering of event types that training and ranking share."""

from typing import TypeVar

from msgspec.structs import replace

from warmstart.schemas.settings import Training

OBJECTIVE_INDEX = 0
UNTYPED_INDEX = 1
UNTYPED_NAME = ""

AnySettings = TypeVar("AnySettings", bound=Training)


def inherit_event_types(settings: AnySettings, trained: Training) -> AnySettings:
    """Return `settings` with the types of `trained` that it lacks appended, and its objective if it has none."""
    event_types = settings.event_types | trained.event_types | settings.event_types
    return replace(settings, event_types=event_types, objective=settings.objective or trained.objective)


def get_retraining_settings(trained: Training, settings: Training) -> Training:
    """Return `trained` with the event types and the objective that `settings` have added or changed since."""
    merged = inherit_event_types(settings, trained)
    return replace(trained, event_types=merged.event_types, objective=merged.objective)


def get_type_names(settings: Training) -> tuple[str, ...]:
    """Return the names by type index: the objective, UNTYPED_NAME and the other types. Empty without an objective."""
    if not settings.objective:
        return ()
    return tuple(dict.fromkeys([settings.objective, UNTYPED_NAME, *settings.event_types]))
