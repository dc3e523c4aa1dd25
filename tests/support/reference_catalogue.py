"""A reference model of the catalogue, which applies item events one by one in timestamp order."""

import msgspec

from warmstart.schemas.events import ItemEvent, parse_item


class ReferenceCatalogue:
    """`events` maps each item id to a complete item event. `trained` holds the model's items in that form."""

    def __init__(self, trained, default_domain):
        self.events = dict(trained)
        self.blocked = set()
        self.deleted = set()
        self._domains = {item_id: event["domain"] for item_id, event in trained.items()}
        self._trained = trained
        self._default_domain = default_domain

    def apply_event(self, event):
        item_id = event["item_id"]
        op = event.get("op")
        fields = {key: value for key, value in event.items() if key not in ("op", "timestamp")}
        if op in ("block", "unblock"):
            (self.blocked.add if op == "block" else self.blocked.discard)(item_id)
        elif op == "delete":
            self.events.pop(item_id, None)
            self.deleted.add(item_id)
        else:
            self._domains[item_id] = fields.get("domain") or self._domains.get(item_id)
            if op is None and fields.keys() - {"item_id", "available"}:
                self.events[item_id] = fields
                self.deleted.discard(item_id)
            elif existing := self.events.get(item_id):
                removes_all = fields.get("attributes", {}) is None
                attributes = {} if removes_all else (existing.get("attributes") or {}) | fields.get("attributes", {})
                self.events[item_id] = existing | fields | {"attributes": attributes}

    def get_item(self, item_id):
        """Return the item, or None if it is unknown or deleted."""
        event = self.events.get(item_id)
        domain = event and (self._domains[item_id] or self._default_domain)
        return event and parse_item(msgspec.convert(event | {"domain": domain}, ItemEvent))
