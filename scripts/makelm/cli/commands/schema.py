"""`makelm schema`: every setting, for editors or for people."""

import argparse
import json

from makelm.arguments import Commands


def register(commands: Commands) -> None:
    parser = commands.add_parser("schema", help="print the JSON schema of a study file")
    parser.add_argument("--markdown", action="store_true", help="print the reference page instead")
    parser.set_defaults(handle=schema)


def schema(arguments: argparse.Namespace) -> None:
    from makelm.cli.reference import reference_page, study_schema
    from makelm.launch.profile import ProfileSettings

    if arguments.markdown:
        print(reference_page(ProfileSettings), end="")
    else:
        print(json.dumps(study_schema(), indent=1))
