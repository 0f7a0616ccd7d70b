"""Turns what the product gives into items: lines like those of released.txt, whose first word is their kind."""

from prometheus_client.parser import text_string_to_metric_families

# Labels and JSON fields whose values come from a fixed list.
ENUMERATED = {
    *("state", "cause", "basis", "fault", "backend", "op", "size_class", "method", "transport", "unit", "collector"),
    *("clock", "kind", "reason", "action", "xid_severity", "severity", "follows", "event", "outcome", "schema_version"),
}
_KEYED_BY_DATA = {"last_completed"}


def of_scrape(text):
    for family in text_string_to_metric_families(text):
        name = family.name + "_total" * (family.type == "counter")
        yield f"metric {name} {family.type}"
        for sample in family.samples:
            for label, value in sample.labels.items():
                yield f"label {name} {label}"
                if label in ENUMERATED and value:
                    yield f"value {name} {label}={value}"


def of_json(document, value, path=""):
    if isinstance(value, list):
        for element in value:
            yield from of_json(document, element, f"{path}[]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            where = f"{path}.{key}".lstrip(".")
            yield f"json {document} {where}"
            if key in ENUMERATED and inner is not None:
                yield f"value {document} {where}={inner}"
            if key not in _KEYED_BY_DATA:
                yield from of_json(document, inner, where)
