"""All settings, with their defaults and descriptions."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from warmstart.schemas.event_types import MAX_EVENT_TYPES, EventTypeName, EventTypeSettings, validate_event_types
from warmstart.schemas.filters import BadRule
from warmstart.schemas.inputs import Domain, Files, Source
from warmstart.schemas.rules import MAX_LISTS, ItemListSettings, ListSettings
from warmstart.schemas.times import DAY_MS


def describe(description: str) -> Meta:
    return Meta(description=description)


class DomainSettings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Per-domain overrides of the settings with the same names."""

    positive: float | None = None
    scale: tuple[float, float] | None = None


class Training(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The settings that affect training. They are stored with the model, and `retrain` reuses them."""

    ranker: Annotated[Literal["blend", "paper"], describe("the learned blend, or the published methods alone")] = (
        "blend"
    )
    default_domain: Annotated[Domain | None, describe("the domain of an item that names none")] = None
    positive: Annotated[float | None, describe("the lowest positive rating; 4 on a five-star scale")] = None
    scale: Annotated[tuple[float, float] | None, describe("the lowest and the highest rating, as LOW,HIGH")] = None
    domains: Annotated[dict[Domain, DomainSettings], describe("`positive` and `scale` by domain")] = field(
        default_factory=dict
    )
    event_types: Annotated[
        dict[EventTypeName, EventTypeSettings],
        Meta(max_length=MAX_EVENT_TYPES),
        describe("the types that events may have"),
    ] = field(default_factory=dict)
    objective: Annotated[str | None, describe("the event type that lists are ranked for")] = None
    anonymous_ids: Annotated[tuple[str, ...], describe("user ids that stand for a visitor who is not logged in")] = ()
    encoder: Annotated[str, describe("the sentence encoder: auto, a Hugging Face name, a directory, or none")] = "auto"
    seed: Annotated[int, Meta(ge=0, lt=2**31), describe("the seed of training and evaluation")] = 0


class Settings(Training, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """All settings. The repr omits the values, because several contain passwords."""

    model: Annotated[str, describe("the directory of model versions")] = "model"
    keep_models: Annotated[int, Meta(ge=2), describe("how many model versions are kept")] = 5
    files: Annotated[Files, describe("how to read input files")] = field(default_factory=Files)

    prefix: Annotated[
        str,
        Meta(pattern=r"^[A-Za-z0-9_.-]{1,100}$"),
        describe("names the topics, the consumer group and the Redis keys"),
    ] = "warmstart"
    kafka: Annotated[str, describe("brokers, as HOST:PORT,...")] = "127.0.0.1:9092"
    kafka_tls: Annotated[bool, describe("reach Kafka over TLS")] = False
    kafka_ca: Annotated[str | None, describe("a PEM file of authorities to trust; implies TLS")] = None
    kafka_certificate: Annotated[str | None, describe("a PEM file with a client certificate; implies TLS")] = None
    kafka_key: Annotated[str | None, describe("a PEM file with that certificate's key")] = None
    kafka_sasl: Annotated[Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] | None, describe("the SASL mechanism")] = (
        None
    )
    kafka_user: Annotated[str | None, describe("the SASL user")] = None
    kafka_password: Annotated[str | None, describe("the SASL password")] = None
    session_seconds: Annotated[float, Meta(ge=1, le=300), describe("silence after which a worker leaves the group")] = (
        10
    )
    partitions: Annotated[int, Meta(ge=1), describe("partitions of the topics that Warmstart creates")] = 12
    sources: Annotated[tuple[Source, ...], describe("existing topics to read as well")] = ()
    schema_registry: Annotated[str | None, describe("the URL of a Schema Registry")] = None
    redis: Annotated[str, describe("a redis://, rediss:// or redis+sentinel:// URL")] = "redis://127.0.0.1:6379"

    http: Annotated[str, Meta(pattern=r"^.+:[0-9]{1,5}$"), describe("where the worker serves HTTP")] = "127.0.0.1:8080"
    token: Annotated[str | None, describe("what the read API and console ask for; needed off loopback")] = None
    log_format: Annotated[Literal["text", "json"], describe("the form of log lines")] = "text"
    log_level: Annotated[Literal["debug", "info", "warning"], describe("the lowest level that a worker logs")] = "info"

    list_size: Annotated[int, Meta(ge=1, le=1000), describe("items in each stored list")] = 30
    lists: Annotated[
        dict[Domain, ListSettings], Meta(max_length=MAX_LISTS), describe("named lists and their rules")
    ] = field(default_factory=dict)
    item_lists: Annotated[ItemListSettings, describe("the rules of every item's lists")] = field(
        default_factory=ItemListSettings
    )
    stored_lists: Annotated[
        tuple[Domain, ...] | None, describe("the domains and named lists that are stored for each user; all by default")
    ] = None
    attributes: Annotated[
        tuple[str, ...], describe("attributes that filters may name even while no item has them")
    ] = ()
    hide_seen: Annotated[bool, describe("keep what a user has rated or viewed out of their lists")] = True
    new_days: Annotated[float, Meta(gt=0, le=36_500), describe("how long an item is new")] = 30
    new_items: Annotated[int, Meta(ge=1, le=100_000), describe("how many of a domain's newest items count as new")] = (
        5000
    )
    max_domains: Annotated[int, Meta(ge=1, le=1000), describe("the most domains that are served")] = 32
    max_items: Annotated[int, Meta(ge=1), describe("the most item ids from the stream, except deleted ones")] = (
        5_000_000
    )
    settings_version: Annotated[
        int, Meta(ge=0, lt=10**18), describe("raise it to put changed list settings in force while other workers run")
    ] = 0
    refresh_share: Annotated[
        float, Meta(gt=0, le=1), describe("the most of a core that a worker spends on keeping idle users' lists fresh")
    ] = 0.1
    history_size: Annotated[int, Meta(ge=1, le=100_000), describe("the newest entries kept of a history")] = 5000
    history_days: Annotated[
        Annotated[float, Meta(gt=0, le=36_500)] | None, describe("drop a user after this long without an event")
    ] = None
    visitor_days: Annotated[
        Annotated[float, Meta(gt=0, le=36_500)] | None, describe("the same for one who has only viewed a single item")
    ] = None
    impression_days: Annotated[float, Meta(gt=0, le=36_500), describe("how long an impression is kept")] = 30
    erasure_days: Annotated[float, Meta(gt=0, le=36_500), describe("the shortest life of an erasure's tombstone")] = 365

    def __post_init__(self) -> None:
        validate_event_types(self.event_types)
        topics = [source.topic for source in self.sources]
        if duplicate_topics := [topic for topic in topics if topics.count(topic) > 1]:
            raise ValueError(f"two sources read the topic {duplicate_topics[0]}; merge them into one")
        sections: dict[str, ListSettings | ItemListSettings] = {
            f"lists.{name}": rules for name, rules in self.lists.items()
        }
        for section, rules in (sections | {"item_lists": self.item_lists}).items():
            try:
                rules.validate_filters()
            except BadRule as error:
                raise ValueError(f"a filter of {section} cannot be used. {error}") from None

    def validate_type_references(self) -> None:
        """Raise ValueError if another setting names a type that is not in `event_types`.

        This is not in `__post_init__`, because each setting is also converted on its own.
        """
        if self.objective is not None and self.objective not in self.event_types:
            raise ValueError(f"objective is {self.objective!r}, which is not in event_types")
        for section in (self.files, *self.files.groups, *self.sources):
            section.validate_declared_types(self.event_types)

    def __repr__(self) -> str:
        return "Settings(...)"

    def get_training_settings(self) -> Training:
        return Training(**{name: getattr(self, name) for name in Training.__struct_fields__})

    @property
    def impression_retention_ms(self) -> int:
        """How long an impression is kept, which is never longer than the user's history."""
        return round(min(self.impression_days, self.history_days or self.impression_days) * DAY_MS)

    @property
    def ratings_topic(self) -> str:
        return f"{self.prefix}.ratings"

    @property
    def items_topic(self) -> str:
        return f"{self.prefix}.items"

    @property
    def changelog_topic(self) -> str:
        return f"{self.prefix}.changelog"

    @property
    def dead_letters_topic(self) -> str:
        return f"{self.prefix}.dead-letters"
