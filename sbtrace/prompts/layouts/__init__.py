"""Convert the common layouts of evaluation data to the columns that sbtrace uses.

Each layout is a function that takes a source, and returns it unchanged if the layout does not
apply.
"""

from sbtrace.prompts.columns import names_prompts, no_columns
from sbtrace.prompts.layouts import answers, benchmarks, options, scores, solutions, standard, text
from sbtrace.prompts.records import Source

# These see the columns under the user's own names.
BY_NAME = [
    benchmarks.arc,
    benchmarks.caa,
    benchmarks.hub_mmlu,
    options.lettered_columns,
    text.instruction_with_input,
    standard.standard_names,
]
# These look for what is still missing once the standard columns have their standard names.
INFERRED = [
    text.other_text,
    text.separate_reply,
    scores.scored_options,
    options.other_options,
    options.answers_as_options,
    options.options_in_one_text,
    answers.other_answer,
    answers.label_as_answer,
    answers.nested_answers,
    options.right_and_wrong,
    solutions.final_answers,
    answers.yes_or_no,
    text.passages,
]


def arrange(source: Source) -> Source:
    """Return the source with every column that has a role under that role's standard name."""
    for layout in BY_NAME:
        source = layout(source)
    for layout in {"data": INFERRED, "log": [solutions.final_answers]}.get(source.kind, []):
        source = layout(source)
    if not names_prompts(source.names()):
        raise no_columns(source.name, source.names())
    return source
