"""The web page's files. They hold no data, so they need no key: the page asks for one and sends it with its calls."""

from pathlib import Path

from flask import Response
from werkzeug.exceptions import NotFound

from pillion.api.dialects.openai import error_body
from pillion.api.wire.routing import Router
from pillion.api.wire.service import Service

router = Router("Web page", error_body)

# Windows takes media types from its registry, where JavaScript is often plain text, which browsers will not run.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {path.name: path for path in (Path(__file__).parents[1] / "web").iterdir() if path.suffix in MEDIA_TYPES}
HEADERS = {
    "Cache-Control": "no-cache",
    "Referrer-Policy": "no-referrer",
    # Nothing loads from elsewhere, nothing inline runs, and the browser refuses to parse any string as HTML.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
}


@router.route("GET", "/", public=True, produces="text/html")
def get_page(service: Service) -> Response:
    """Show the chat page."""
    return get_page_file(service, "index.html")


@router.route("GET", "/web/<name>", public=True, produces="*/*")
def get_page_file(service: Service, name: str) -> Response:
    """Fetch one of the page's scripts, styles or images."""
    if name not in FILES:
        raise NotFound("the page has no such file")
    return Response(FILES[name].read_bytes(), mimetype=MEDIA_TYPES[FILES[name].suffix], headers=HEADERS)
