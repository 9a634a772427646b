"""Fill a page's template. Every value is escaped, so a run's text is only ever text."""

from functools import cache
from typing import Any

import jinja2

from pentagym.analysis.compare.formatting import counted, money
from pentagym.viewer import index, queries
from pentagym.viewer.pages import conversation, formatting, overview
from pentagym.viewer.pages.routes import COLUMNS

_FILTERS = ("number", "signed", "share", "tone", "ending", "as_text", "indented", "brief")
_FUNCTIONS = ("link", "relink", "rollout_link", "group_link", "when", "is_failure")


def render(page: str, **variables: Any) -> str:
    # Applied to the whole page, as text also reaches it through macros and attributes.
    return formatting.visible(_engine().get_template(f"{page}.html").render(page=page, **variables))


@cache
def _engine() -> jinja2.Environment:
    engine = jinja2.Environment(
        loader=jinja2.PackageLoader("pentagym.viewer"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    engine.filters |= {name: getattr(formatting, name) for name in _FILTERS}
    engine.filters |= {"counted": counted, "money": money, "commas": "{:,}".format}
    engine.globals |= {name: getattr(formatting, name) for name in _FUNCTIONS}
    engine.globals |= {
        "zip": zip,
        "question": conversation.question,
        "image_link": conversation.image_link,
        "media_in": conversation.media_in,
        "earlier": conversation.earlier,
        "head_and_rest": conversation.head_and_rest,
        "progress": overview.progress,
        "planned": overview.planned,
        "dig": overview.dig,
        "STAGES": overview.STAGES,
        "PAGE": queries.PAGE,
        "COLUMNS": COLUMNS,
        "ORDERS": queries.ORDERS,
        "TASK_ORDERS": queries.TASK_ORDERS,
        "PLACES": index.PLACES,
        "NOTHING": formatting.NOTHING,
    }
    return engine
