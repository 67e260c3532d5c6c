from prometheus_client.parser import text_string_to_metric_families


def save(path, text):
    """All at once, so that a test decides what the guard can see."""
    draft = path.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(path)


class Scrape:
    def __init__(self, text):
        families = text_string_to_metric_families(text if isinstance(text, str) else text.decode())
        self.samples = [sample for family in families for sample in family.samples]

    def values(self, name, **labels):
        return [
            sample.value
            for sample in self.samples
            if sample.name == f"guardrail_{name}" and labels.items() <= sample.labels.items()
        ]

    def total(self, name, **labels):
        values = self.values(name, **labels)
        assert values, f"no {name} has {labels}"
        return sum(values)
