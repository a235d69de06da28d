"""A Sphinx extension that writes the reference of study keys from the option models."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from sphinx.application import Sphinx
from sphinx.errors import ExtensionError
from sphinx.pycode import ModuleAnalyzer

from simstudy.core.options import Options
from simstudy.plugins import registry
from simstudy.study.schema import StudyFile

PLACEHOLDER = "<!-- study keys -->"
TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", dict: "table"}

type Headings = dict[type[BaseModel], str]


def find_description(model: type[BaseModel], name: str) -> str:
    """Return the docstring of a field, from the first class that gives it one."""
    for base in model.__mro__[: model.__mro__.index(Options)]:
        docstrings = ModuleAnalyzer.for_module(base.__module__).find_attr_docs()
        if lines := docstrings.get((base.__qualname__, name)):
            return " ".join(lines).strip()
    raise ExtensionError(f"The field {model.__name__}.{name} has no docstring.")


def get_annotation(field: FieldInfo) -> Any:
    """Return a field's type. A field that accepts a plug-in is `Any`, and has a default table."""
    if field.annotation is Any and isinstance(field.default_factory, type):
        return field.default_factory
    return field.annotation


def iterate_nested_models(annotation: Any) -> Iterator[type[BaseModel]]:
    annotation = getattr(annotation, "__value__", annotation)  # of a type alias
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from iterate_nested_models(argument)


def format_type(annotation: Any, headings: Headings) -> str:
    """Describe a type in TOML's terms, with a link for each nested model."""
    annotation = getattr(annotation, "__value__", annotation)
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return format_type(arguments[0], headings)
    if origin is Literal:
        return " or ".join(f"`{json.dumps(value)}`" for value in arguments)
    if origin is Union:
        alternatives = dict.fromkeys(format_type(x, headings) for x in arguments)
        return " or ".join(filter(None, alternatives))
    if origin is tuple:
        return "list"
    if origin is dict:
        has_nested_model = any(iterate_nested_models(annotation))
        return f"table of {format_type(arguments[1], headings)}" if has_nested_model else "table"
    if annotation in headings:
        return f"[{headings[annotation]}](#keys-{annotation.__name__.lower()})"
    return TYPE_NAMES.get(annotation, "")


def format_default(field: FieldInfo) -> str:
    """Describe a default, unless it is empty or a table, whose keys have their own defaults."""
    if field.is_required():
        return "required"
    if field.default_factory or field.default in (None, "", (), {}):
        return ""
    return f"default `{json.dumps(field.default)}`"


def format_section(model: type[BaseModel], headings: Headings) -> str:
    summary = (model.__doc__ or "").strip().partition("\n\n")[0]
    blocks = [f"(keys-{model.__name__.lower()})=\n### {headings[model]}", summary]
    for name, field in model.model_fields.items():
        details = [format_type(get_annotation(field), headings), format_default(field)]
        term = f"**`{field.alias or name}`** {'; '.join(filter(None, details))}"
        blocks.append(f"{term}\n: {find_description(model, name)}")
    return "\n\n".join(blocks)


def list_nested_models(model: type[BaseModel], path: str, headings: Headings) -> Headings:
    """Return the models under `model` that `headings` lacks, each named by its first key path."""
    nested: Headings = {}
    for name, field in model.model_fields.items():
        for table in iterate_nested_models(get_annotation(field)):
            if table not in headings | nested:
                tag = table.model_fields.get("type")
                nested[table] = tag.default if tag else f"{path}.{name}".removeprefix(".")
                nested |= list_nested_models(table, nested[table], headings | nested)
    return nested


def format_reference() -> str:
    groups: dict[str, Headings] = {
        "The study": {StudyFile: "Top level"},
        "Scenarios": {registry.get_built_in_generator(x): x for x in registry.GENERATORS},
        "Estimators": {registry.get_built_in_estimator(x): x for x in registry.ESTIMATORS},
    }
    headings = {model: name for group in groups.values() for model, name in group.items()}
    sections = []
    for title, group in groups.items():
        sections.append(f"## {title}")
        for model, name in group.items():
            nested = list_nested_models(model, "" if model is StudyFile else name, headings)
            headings |= nested
            sections.extend(format_section(table, headings) for table in (model, *nested))
    return "\n\n".join(sections)


def insert_reference(_app: Sphinx, _page: str, source: list[str]) -> None:
    if PLACEHOLDER in source[0]:
        source[0] = source[0].replace(PLACEHOLDER, format_reference())


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("source-read", insert_reference)
    return {"parallel_read_safe": True}
