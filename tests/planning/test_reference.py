"""The schema and the reference page stay true to the settings classes."""

import jsonschema
import pytest
from support.studies import ROOT

from makelm.cli.reference import reference_page, study_schema
from makelm.config.document import read_document
from makelm.launch.profile import ProfileSettings

SCHEMA = jsonschema.Draft202012Validator(study_schema())


def test_the_reference_page_is_current():
    page = (ROOT / "docs" / "reference.md").read_text()
    assert page == reference_page(ProfileSettings), "run `make reference`"


@pytest.mark.parametrize(
    "path", [ROOT / "config.yaml", *sorted(ROOT.glob("recipes/*.yaml"))], ids=lambda path: path.name
)
def test_the_schema_takes_shipped_studies_and_no_unknown_key(path):
    study = read_document(path).data
    SCHEMA.validate(study)
    next(iter(study.get("pretrain", study.get("finetune")).values()))["no_such_key"] = 1
    assert not SCHEMA.is_valid(study)
