import json

import jsonschema
import pytest

import mindlayers as ml
from mindlayers._module.registry import all_layer_types, is_built_in
from mindlayers._persistence.examples import replay, stored_examples
from mindlayers._persistence.loading import build_model
from mindlayers._persistence.schema import json_schema
from mindlayers.serialization.reader import open_document
from tests.golden import FOLDER, golden_files, signatures
from tests.golden.generate import ENCODINGS

REMEDY = "run python -m tests.golden.generate"


@pytest.mark.parametrize("path", golden_files(), ids=lambda path: path.name)
def test_a_golden_file_loads_and_gives_its_outputs(path):
    with open_document(path) as document:
        built = build_model(document, examples=document.content["examples"])
    assert replay(built["model"], stored_examples(built["examples"])).mismatch is None


def records():
    for path in golden_files():
        with open_document(path, header_only=True) as document:
            yield from document.layers.values()


def test_every_layer_type_has_a_golden_file_at_its_current_version():
    current = {(name, cls._version) for name, cls in all_layer_types().items() if is_built_in(cls)}
    assert not current - {(record["type"], record["version"]) for record in records()}, REMEDY


def test_no_op_or_layer_has_changed_what_files_rely_on():
    """If one must change, give the layer a new version or the op a new name."""
    recorded, current = signatures.recorded(), signatures.current()
    assert {name for name in recorded if name.startswith("op ")} <= current.keys()
    assert not current.keys() - recorded.keys(), REMEDY
    assert current == {name: recorded[name] for name in current}, f"for a new setting, {REMEDY}"


def test_every_encoding_has_a_golden_file():
    assert all((FOLDER / "encodings" / name).exists() for name in ENCODINGS), REMEDY


def test_the_writer_still_spells_a_file_the_same():
    golden = FOLDER / "encodings" / "base64.json"
    ours, theirs = json.loads(ml.load(golden).to_json()), json.loads(golden.read_text("utf-8"))
    assert ours["layers"] == theirs["layers"]
    assert ours["weight_checksums"].items() <= theirs["weight_checksums"].items()


def test_golden_files_follow_the_schema():
    schema = json_schema()
    by_type = schema["$defs"]["layer"]["allOf"]
    for path in golden_files():
        if path.suffix == ".json":
            document = json.loads(path.read_text("utf-8"))
            # Trying every type's condition on every record would take minutes.
            used = {record["type"] for record in document["layers"]}
            relevant = [r for r in by_type if r["if"]["properties"]["type"]["const"] in used]
            schema["$defs"]["layer"]["allOf"] = relevant
            jsonschema.Draft202012Validator(schema).validate(document)
